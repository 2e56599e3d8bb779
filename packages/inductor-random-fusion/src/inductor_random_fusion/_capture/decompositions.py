"""Inductor's decompositions, less those that would hide a random op from our pass."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _compat
from .._planning.requests import family, is_described
from .._rewriting.replacements import cpu_dropout_scale

Table = Mapping[Any, Callable[..., Any]]

# Inductor builds these from uniforms and normals, which the portable stream then supplies.
_DERIVED = ("cauchy", "exponential", "geometric", "log_normal", "rrelu_with_noise")


class WithoutRandomOps(dict[Any, Callable[..., Any]]):
    """Adapts ``given``, or else Inductor's own table."""

    def __init__(self, given: Table | None, keep_derived: bool) -> None:
        self._made_from = given, keep_derived
        for op, decompose in (_compat.select_decomp_table() if given is None else given).items():
            name = family(op)
            if keep_derived and name in _DERIVED:
                self[op] = decompose
            elif name == "rrelu_with_noise":
                self[op] = functools.partial(_rrelu, decompose)
            elif name == "native_dropout_backward":
                self[op] = functools.partial(_dropout_backward, decompose)
            elif not is_described(op):
                self[op] = decompose

    def __reduce__(self) -> tuple[Any, ...]:
        # The table is pickled into the graph cache's key, and its entries cannot be.
        return type(self), self._made_from


def _rrelu(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    training = args[4] if len(args) > 4 else kwargs.get("training", False)
    return NotImplemented if training else decompose(*args, **kwargs)


def _dropout_backward(
    decompose: Callable[..., Any], grad: torch.Tensor, mask: torch.Tensor, scale: float, **rest: Any
) -> Any:
    """Scale gradients by the same rounded number as the forward pass."""
    if (
        grad.device.type == "cpu"
        and grad.is_floating_point()
        and isinstance(scale, float)
        and scale
    ):
        scale = cpu_dropout_scale(1 / scale, grad.dtype)
    return decompose(grad, mask, scale, **rest)
