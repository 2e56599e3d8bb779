"""What AOTAutograd and its cache get wrong, put right for the backend and inside Inductor."""

from .compiling import check_hooks, compile_safely
from .hooks import hidden
from .saved import readers_of_inputs, save_what_inputs_cannot_give_back
from .writes import MustRunEagerlyError

__all__ = [
    "MustRunEagerlyError",
    "check_hooks",
    "compile_safely",
    "hidden",
    "readers_of_inputs",
    "save_what_inputs_cannot_give_back",
]
