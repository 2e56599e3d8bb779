"""Inductor's decompositions, less those that would hide a random op from our pass."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._replacements import cpu_dropout_scale
from ._requests import family, is_described

Table = Mapping[Any, Callable[..., Any]]

# Inductor builds these from uniforms and normals, which the portable stream then supplies.
_DERIVED = ("cauchy", "exponential", "geometric", "log_normal", "rrelu_with_noise")


def without_random_ops(table: Table, keep_derived: bool) -> Table:
    result = {}
    for op, decompose in table.items():
        name = family(op)
        if keep_derived and name in _DERIVED:
            result[op] = decompose
        elif name == "rrelu_with_noise":
            result[op] = functools.partial(_rrelu, decompose)
        elif name == "native_dropout_backward":
            result[op] = functools.partial(_dropout_backward, decompose)
        elif not is_described(op):
            result[op] = decompose
    return result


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
