"""What AOTAutograd and its cache get wrong, put right for the backend and inside Inductor."""

from .compiling import check_hooks, compile_safely, eagerly

__all__ = ["check_hooks", "compile_safely", "eagerly"]
