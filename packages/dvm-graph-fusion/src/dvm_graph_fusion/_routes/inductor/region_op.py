"""The op that stands for a region in Inductor's graphs."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import _compat, _report
from ..._ir.program import Program, Value
from ..._ir.reference import empty_outputs
from ..._runtime.region import region_for

_SCHEMA = "region(str program, Tensor[] tensors, Scalar[] numbers) -> Tensor[]"

_library: torch.library.Library | None = None
_library_lock = threading.Lock()


def _arguments(program: Program, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    """The op's two lists, merged into the program's order."""
    remaining = {True: iter(tensors), False: iter(numbers)}
    return [next(remaining[_is_tensor(value)]) for value in program.arguments]


def _is_tensor(argument: Value) -> bool:
    return argument.op == "tensor" or "tensor" in argument.attr


def _run_region(program: str, tensors: list[Any], numbers: list[Any]) -> list[torch.Tensor]:
    region = region_for(program)
    if not _report.is_recorded(region):  # the graph came from Inductor's cache
        _report.record([region])
    return list(region._run(*_arguments(region._program, tensors, numbers)))


def _fake_region(program: str, tensors: list[Any], numbers: list[Any]) -> list[torch.Tensor]:
    parsed = region_for(program)._program
    return list(empty_outputs(parsed, _arguments(parsed, tensors, numbers)))


def define_op() -> None:
    """One op serves every region, and it stays defined: compiled graphs outlive ``disable()``."""
    global _library
    with _library_lock:
        if _library is None:
            tags = (_compat.flexible_layout_tag(), torch.Tag.pt2_compliant_tag)
            _library = torch.library.Library("dvm", "FRAGMENT")
            _library.define(_SCHEMA, tags=tags)
            _library.impl("region", _run_region, "CompositeExplicitAutograd")
            torch.library.register_fake("dvm::region", _fake_region, lib=_library)


def add_op_call(graph: Graph, program: Program, args: Sequence[Node]) -> Node:
    lists: dict[bool, list[Node]] = {True: [], False: []}
    for value, node in zip(program.arguments, args, strict=True):
        lists[_is_tensor(value)].append(node)
    op = torch.ops.dvm.region.default
    return graph.call_function(op, (program.to_json(), lists[True], lists[False]))
