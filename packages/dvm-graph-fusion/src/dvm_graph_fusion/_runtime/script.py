"""Stand-alone test scripts for single regions."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ir.program import Program
from .._ir.reference import interpret
from .._ir.sizes import contiguous_strides, evaluate_all

DEFAULT_SIZE = 8

_TEMPLATE = '''\
"""Runs one fused region on random inputs, and compares it with the reference interpreter."""

from dvm_graph_fusion._runtime.script import check_region

{listing}
PROGRAM = {program!r}

# For each argument: a tensor's strides, a size, or None to have one chosen.
EXAMPLE = {example!r}


def test_region():
    check_region(PROGRAM, EXAMPLE)


if __name__ == "__main__":
    test_region()
    print("The region matches the reference interpreter.")
'''


def script_for(program: Program, example: Sequence[Any] | None) -> str:
    return _TEMPLATE.format(
        listing="\n".join(f"# {line}" for line in str(program).splitlines()),
        program=program.to_json(),
        example=example or [None] * len(program.arguments),
    )


def check_region(program_json: str, example: Sequence[Any]) -> None:
    """Scripts that users have written out call this, so its name and signature stay."""
    from .region import region_for

    region = region_for(program_json)
    args = _random_arguments(region._program, example)
    # The reference goes first, since the machine may overwrite arguments that are dead.
    expected = interpret(region._program, args)
    torch.testing.assert_close(region._run(*args), expected, equal_nan=True, check_stride=True)


def _random_arguments(program: Program, example: Sequence[Any]) -> list[Any]:
    generator = torch.Generator().manual_seed(0)
    args = [DEFAULT_SIZE if given is None else given for given in example]
    for position, value in enumerate(program.arguments):
        dtype = getattr(torch, value.dtype)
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
                low, high = (0, 2) if dtype == torch.bool else (1, 3)
                memory = torch.randint(low, high, (length,), generator=generator)
            args[position] = memory.to(program.device, dtype).as_strided(shape, strides)
    return args
