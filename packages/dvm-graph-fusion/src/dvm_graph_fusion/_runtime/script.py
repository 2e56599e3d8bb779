"""Runs a stand-alone test script. Those of release 0.1.0 import this path, so it stays."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ir.program import INDEXED, Program
from .._ir.reference import interpret, torch_dtype
from .._ir.sizes import contiguous_strides, evaluate_all
from .region import region_for

DEFAULT_SIZE = 8


def check_region(program_json: str, example: Sequence[Any]) -> None:
    """Run a region on random inputs, and assert that it matches the reference interpreter.

    ``example`` has a member for each argument: a tensor's strides, a size, or None for any.
    """
    region = region_for(program_json)
    args = _random_arguments(region._program, example)
    # The reference goes first, since the machine may overwrite arguments that are dead.
    expected = interpret(region._program, args)
    torch.testing.assert_close(region._run(*args), expected, equal_nan=True, check_stride=True)


def _random_arguments(program: Program, example: Sequence[Any]) -> list[Any]:
    if len(example) != len(program.arguments):
        raise ValueError(f"the example has {len(example)} arguments, not {len(program.arguments)}")
    generator = torch.Generator().manual_seed(0)
    sizes = [program.values[v.args[1]] for v in program.values if v.op == "checked_index"]
    args = [DEFAULT_SIZE if given is None else given for given in example]
    lengths = [
        program.values[v.args[0]].shape[v.attr[0]] for v in program.values if v.op in INDEXED
    ]
    lengths += [int(size.number) for size in sizes if size.op == "constant"]
    bound = min([3, *evaluate_all(lengths, args)])
    for position, value in enumerate(program.arguments):
        dtype = torch_dtype(value.dtype)
        if value.op == "scalar" and dtype.is_floating_point:
            args[position] = 0.5
        elif value.op == "tensor":
            shape = evaluate_all(value.shape, args)
            strides = example[position] or evaluate_all(contiguous_strides(value.shape), args)
            length = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
            if dtype.is_floating_point:
                memory = torch.randn(length, generator=generator)
            else:
                # Small and positive, to be valid as divisors and as class indices.
                low, high = (0, 2) if dtype == torch.bool else (min(1, bound - 1), bound)
                memory = torch.randint(low, high, (length,), generator=generator)
            args[position] = memory.to(program.device, dtype).as_strided(shape, strides)
    return args
