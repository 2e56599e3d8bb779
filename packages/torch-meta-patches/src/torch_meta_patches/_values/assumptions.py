"""What we assume about values that cannot be known, and how the user hears of it."""

import math
import sys
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from .._compat import Op, schema_of, short_name
from .._dispatch.holding import Patch
from .._dispatch.interception import Arguments, Keywords, arguments_by_name
from .._ledger import LEDGER
from .._shared.life_cycle import check_choice
from . import twins
from .twins import Contents, Step

BALANCED = "choices such as expert routing and the next token are spread evenly"
FINITE = "no element is NaN or infinite"
NONZERO = "every element is nonzero (true, or 1)"
DISTINCT = "every element is different"

_EVERYDAY_NAMES = {
    "_local_scalar_dense": "bool() or .item()",
    "_to_copy": ".tolist() or .cpu()",
    "index": "boolean indexing",
}
_OWN_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/")
# For each op that chooses elements, the position of the indices among its results.
_CHOICES = {
    "topk": 1, "sort": 1, "max": 1, "min": 1, "kthvalue": 1, "median": 1,
    "argmax": 0, "argmin": 0, "multinomial": 0, "randperm": 0,
}  # fmt: skip


class UnknownValueError(RuntimeError):
    """An op needed values that a meta tensor does not have, and assuming was not allowed."""


class AssumedValueWarning(UserWarning):
    """An op needed values that a meta tensor does not have, and they were assumed."""


@dataclass(frozen=True)
class Policy:
    assume: str = "balanced"
    strict: bool = False

    def __post_init__(self) -> None:
        check_choice("assume", self.assume, ("balanced", "nonzero"))
        check_choice("strict", self.strict, (False, True))


_warned: set[str] = set()


def _install(patches: ExitStack) -> None:
    patches.callback(_warned.clear)


policy: Patch[Policy] = Patch(_install)


def announce(op: Op, assumption: str) -> None:
    """An assumption is about to decide something: raise, or list it and warn once."""
    name = short_name(op)
    subject = (
        f"{_EVERYDAY_NAMES[name]} (aten.{name})" if name in _EVERYDAY_NAMES else f"aten.{name}"
    )
    frame, levels = _users_frame()
    file, line = frame.f_code.co_filename, frame.f_lineno
    problem = (
        f"{subject} at {file}:{line} needs values that are not known on the meta device (they "
        "depend on weights or random numbers, exceed max_known_elements, or reached meta before "
        "the patches were on)"
    )
    options = policy.options
    if options is None or options.strict:
        LEDGER.declined(f"{subject} at {Path(file).name}:{line}", "unknown values, in strict mode")
        raise UnknownValueError(
            f"{problem}. Outside strict mode we would assume that {assumption}."
        )
    LEDGER.applied(f"{subject} at {Path(file).name}:{line}", f"assumed that {assumption}")
    if assumption not in _warned:
        _warned.add(assumption)
        message = f"{problem}. Assuming that {assumption}; report() lists every such place."
        warnings.warn(message, AssumedValueWarning, stacklevel=levels)


def _users_frame() -> tuple[FrameType, int]:
    frame, levels = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame, levels = frame.f_back, levels + 1
    return frame, levels


def presume(op: Op, args: Arguments, kwargs: Keywords, result: Any, limit: int) -> None:
    """Give plausible values to a choice among, or a health check of, unknown numbers.

    They carry their assumption with them, which is announced only if they come to decide
    something.
    """
    name = short_name(op)
    if name in ("isnan", "isinf"):
        presume_finite(result, False)
    elif name in _CHOICES and not schema_of(op).is_mutable:
        outputs = result if isinstance(result, tuple) else (result,)
        options = policy.options
        if len(outputs) > _CHOICES[name] and (options is None or options.assume == "balanced"):
            indices = outputs[_CHOICES[name]]
            if indices.numel() <= limit and twins.view_of(indices) is None:
                _spread_evenly(name, arguments_by_name(op, args, kwargs), indices)


def presume_finite(verdict: torch.Tensor, if_finite: bool) -> None:
    if twins.view_of(verdict) is None:

        def contents() -> list[Contents]:
            return [Contents(torch.full((1,), if_finite, dtype=torch.uint8, device="cpu"))]

        twins.attach(verdict, Step(contents, (), frozenset([FINITE])), uniform=True)


def _spread_evenly(name: str, named: Keywords, indices: torch.Tensor) -> None:
    source = named.get("self", indices)
    dim: Any = named.get("dim", None if name in ("argmax", "argmin") else -1)
    candidates = source.numel() if dim is None or source.dim() == 0 else source.shape[dim]
    shape = tuple(indices.shape)
    several = name in ("topk", "sort", "multinomial", "randperm") and bool(shape)

    def choose() -> torch.Tensor:
        chosen = torch.empty(shape, dtype=torch.long, device="cpu")
        by_row = chosen.movedim(dim, -1) if several else chosen.unsqueeze(-1)
        *rows, each = by_row.shape
        # A full ordering moves on by one, so that its first k columns are balanced too.
        starts = torch.arange(math.prod(rows), device="cpu") * (each if each < candidates else 1)
        # Special tokens, which would end a generation early, sit at the ends of a vocabulary.
        picks = starts[:, None] + torch.arange(each, device="cpu") + candidates // 2
        by_row.copy_((picks % candidates).view(by_row.shape))
        return chosen

    twins.attach_values(indices, choose, [BALANCED])
