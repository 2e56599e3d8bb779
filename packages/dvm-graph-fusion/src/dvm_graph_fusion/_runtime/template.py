"""The text of a stand-alone test script for one region."""

from collections.abc import Sequence
from typing import Any

from .._ir.program import Program

_TEMPLATE = '''\
"""Runs one fused region on random inputs, and compares it with the reference interpreter."""

from dvm_graph_fusion.testing import check_region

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
