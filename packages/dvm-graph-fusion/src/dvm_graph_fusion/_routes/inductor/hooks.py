"""Adds region fusion to Inductor, as a post-grad pass."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch.fx import Graph, GraphModule

from ... import _compat, _report
from ..._frontend.effects import output_views
from ..._frontend.rewrite import fuse_graph
from ..._options import Options
from ..._runtime.region import region_for
from ..._shared.patching import wrapped
from ..._targets import target_for
from ..._targets.extension import native
from .. import safeguards
from ..thread_patch import in_this_thread
from . import decomposed
from .region_op import add_op_call, define_ops


def fuse_post_grad(graph: Graph, options: Options) -> None:
    if _compat.inductor_writes_cpp_wrapper():
        _report.record([], [("graph", "a C++ wrapper cannot call regions")])
        return
    # Inductor plans this graph's memory, so a region must not overwrite its arguments.
    programs, declined, refused = fuse_graph(graph, options, add_op_call, donate=False)
    # Inductor's own code computes what eager refuses, and makes views that autograd cannot track.
    shared = [view for views, is_shared in output_views(graph) if is_shared for view in views]
    for node in (*refused, *shared):
        node.meta["should_fallback"] = True
    regions = [region_for(program.to_json()) for program in programs]
    for device in {region.device for region in regions}:
        target_for(device).prefetch()
    _report.record(regions, declined)


def _keeping_copies_of_inputs(remove_noops: Callable[[Graph], None], graph: Graph) -> None:
    """Without its copy, a joint graph would save the input itself, even one that it writes to."""
    safeguards.save_what_inputs_cannot_give_back(graph)
    with safeguards.hidden(safeguards.readers_of_inputs(graph)):
        remove_noops(graph)


def _compile_safely(
    original: Callable[..., Any],
    module: GraphModule,
    inputs: Sequence[Any],
    *rest: Any,
    **more: Any,
) -> Any:
    """By now the inputs are flat, and the next step is AOTAutograd."""
    compile_graph = functools.partial(original, module, inputs, *rest, **more)
    if _compat.inductor_compiles_ahead_of_time():
        return compile_graph()
    with (
        decomposed.checked_decompositions(),
        in_this_thread(*_compat.REMOVE_NOOPS.place(), _keeping_copies_of_inputs),
    ):
        return safeguards.compile_safely(compile_graph, module, inputs)


def install(patches: ExitStack, options: Callable[[], Options]) -> None:
    # This imports Inductor, which fuse() does without.
    from ..._shared.passes import PackagePass, Stage, inductor_settings

    def settings() -> dict[str, PackagePass]:
        fusion = PackagePass(Stage.REGION_FUSION, fuse_post_grad, options())
        return {"post_grad_custom_post_pass": fusion}

    native()
    safeguards.check_hooks()
    _compat.REMOVE_NOOPS.get()
    _compat.DECOMPOSE.get()
    define_ops()
    patches.enter_context(wrapped(*_compat.COMPILE_FLAT_GRAPH.place(), _compile_safely))
    patches.enter_context(inductor_settings(settings))
