"""``enable()``: regions inside ordinary Inductor, as a post-grad pass."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch.fx import Graph, Node

from .. import _compat, _report
from .._frontend.rewrite import fuse_graph
from .._ir.program import Program, Value
from .._ir.reference import empty_outputs
from .._options import Options
from .._runtime import cuda
from .._runtime.machine import native
from .._runtime.region import region_for
from .._shared.switch import Handle, Switch, parse_options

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


def _define_op() -> None:
    """One op serves every region, and it stays defined: compiled graphs outlive ``disable()``."""
    global _library
    with _library_lock:
        if _library is None:
            tags = (_compat.flexible_layout_tag(), torch.Tag.pt2_compliant_tag)
            _library = torch.library.Library("dvm", "FRAGMENT")
            _library.define(_SCHEMA, tags=tags)
            _library.impl("region", _run_region, "CompositeExplicitAutograd")
            torch.library.register_fake("dvm::region", _fake_region, lib=_library)


def _add_op_call(graph: Graph, program: Program, args: Sequence[Node]) -> Node:
    lists: dict[bool, list[Node]] = {True: [], False: []}
    for value, node in zip(program.arguments, args, strict=True):
        lists[_is_tensor(value)].append(node)
    op = torch.ops.dvm.region.default
    return graph.call_function(op, (program.to_json(), lists[True], lists[False]))


def fuse_post_grad(graph: Graph, options: Options) -> None:
    if _compat.inductor_writes_cpp_wrapper():
        _report.record([], [("graph", "a C++ wrapper cannot call regions")])
        return
    # Inductor plans this graph's memory, so a region must not overwrite its arguments.
    programs, declined = fuse_graph(graph, options, _add_op_call, donate=False)
    regions = [region_for(program.to_json()) for program in programs]
    for device in {region.device for region in regions}:
        cuda.prefetch(device)
    _report.record(regions, declined)


def _install(patches: ExitStack) -> None:
    # This imports Inductor, which fuse() does without.
    from .._shared.passes import PackagePass, Stage, inductor_settings

    def settings() -> dict[str, PackagePass]:
        fusion = PackagePass(Stage.REGION_FUSION, fuse_post_grad, SWITCH.options or Options())
        return {"post_grad_custom_post_pass": fusion}

    native()
    _define_op()
    patches.enter_context(inductor_settings(settings))


SWITCH: Switch[Options] = Switch(_install)


def enable(**options: Any) -> Handle:
    """Fuse regions in each later Inductor compile.

    The options are ``deny``, ``max_regions``, ``noncontiguous``, ``specialize`` and
    ``channels_last``. While they are in force, they are also the defaults of ``backend="dvm"``
    and of ``fuse``.
    """
    return SWITCH.enable(parse_options(Options, options))


def disable() -> None:
    """Undo every ``enable()``. Graphs that are already compiled stay as they are."""
    SWITCH.disable()


def is_enabled() -> bool:
    return SWITCH.is_enabled()


class DvmGraphFusionPatch:
    """``enable()`` as a class. Its methods work on the class itself and on an instance."""

    def __init__(self, **options: Any) -> None:
        parse_options(Options, options)
        self._handles: list[Handle] = []
        self._options = options
        # An instance's methods use its options, and undo only what it did.
        self.enable = self._enable  # type: ignore[method-assign]
        self.disable = self._disable  # type: ignore[method-assign]

    @staticmethod
    def enable(**options: Any) -> Handle:
        return enable(**options)

    @staticmethod
    def disable() -> None:
        disable()

    def _enable(self, **options: Any) -> Handle:
        self._handles.append(enable(**{**self._options, **options}))
        return self._handles[-1]

    def _disable(self) -> None:
        while self._handles:
            self._handles.pop().disable()

    def __enter__(self) -> Self:
        self._enable()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._handles:
            self._handles.pop().disable()
