"""The ops that stand for a region in Inductor's graphs."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import _compat, _report
from ..._ir.program import Program, Value
from ..._ir.reference import empty_outputs
from ..._runtime.region import region_for

_SIGNATURE = "(str program, Tensor[] tensors, Scalar[] numbers) -> Tensor[]"

_library: torch.library.Library | None = None
_library_lock = threading.Lock()


def _arguments(program: Program, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    """The op's two lists, merged into the program's order."""
    remaining = {True: iter(tensors), False: iter(numbers)}
    return [next(remaining[_is_tensor(value)]) for value in program.arguments]


def _is_tensor(argument: Value) -> bool:
    return argument.op == "tensor" or "tensor" in argument.attr


def _can_go_stale(argument: Value) -> bool:
    """A CUDA graph keeps a launch's numbers. Inductor captures anew only for another Python int."""
    return argument.op == "scalar" and (_is_tensor(argument) or argument.dtype.is_floating)


def _run_region(program: str, tensors: list[Any], numbers: list[Any]) -> list[torch.Tensor]:
    region = region_for(program)
    if not _report.is_recorded(region):  # the graph came from Inductor's cache
        _report.record([region])
    return list(region._run(*_arguments(region._program, tensors, numbers)))


def _fake_region(program: str, tensors: list[Any], numbers: list[Any]) -> list[torch.Tensor]:
    parsed = region_for(program)._program
    return list(empty_outputs(parsed, _arguments(parsed, tensors, numbers)))


def define_ops() -> None:
    """They serve every region, and stay defined: compiled graphs outlive ``disable()``."""
    global _library
    with _library_lock:
        if _library is None:
            _library = torch.library.Library("dvm", "FRAGMENT")
            common = (_compat.flexible_layout_tag(), torch.Tag.pt2_compliant_tag)
            ops = {"region": common, "region_with_numbers": (*common, torch.Tag.cudagraph_unsafe)}
            for name, tags in ops.items():
                _library.define(name + _SIGNATURE, tags=tags)
                _library.impl(name, _run_region, "CompositeExplicitAutograd")
                torch.library.register_fake(f"dvm::{name}", _fake_region, lib=_library)


def add_op_call(graph: Graph, program: Program, args: Sequence[Node]) -> Node:
    lists: dict[bool, list[Node]] = {True: [], False: []}
    for value, node in zip(program.arguments, args, strict=True):
        lists[_is_tensor(value)].append(node)
    is_replayable = not any(map(_can_go_stale, program.arguments))
    op = (torch.ops.dvm.region if is_replayable else torch.ops.dvm.region_with_numbers).default
    return graph.call_function(op, (program.to_json(), lists[True], lists[False]))
