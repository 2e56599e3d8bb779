"""What AOTAutograd and its cache get wrong, put right for the backend and inside Inductor."""

from .compiling import check_hooks, compile_safely
from .hiding import hidden
from .lost_writes import MustRunEagerlyError
from .version_checks import readers_of_inputs, save_what_inputs_cannot_give_back

__all__ = [
    "MustRunEagerlyError",
    "check_hooks",
    "compile_safely",
    "hidden",
    "readers_of_inputs",
    "save_what_inputs_cannot_give_back",
]
