"""The arguments of one call of a program, for any runner."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ir.program import Program
from .._ir.reference import torch_dtype
from .._ir.sizes import evaluate_all


def check_arguments(program: Program, args: Sequence[Any]) -> None:
    """A kernel takes only addresses from its tensors, and would read past their ends."""
    device = torch.device(program.device)
    for position, value in enumerate(program.arguments):
        if value.op == "tensor":
            arg = args[position]
            given = (tuple(arg.shape), arg.dtype, arg.device)
            expected = (evaluate_all(value.shape, args), torch_dtype(value.dtype), device)
            if given != expected:
                raise ValueError(
                    f"argument {position} of {program.name} must have the shape, dtype and "
                    f"device {expected}, not {given}"
                )


def example_of(program: Program, args: Sequence[Any]) -> list[Any]:
    """For each argument: a tensor's strides, a symbol's value, or None for a scalar."""
    return [
        arg.stride() if value.op == "tensor" else arg if value.op == "symbol" else None
        for value, arg in zip(program.arguments, args, strict=False)
    ]
