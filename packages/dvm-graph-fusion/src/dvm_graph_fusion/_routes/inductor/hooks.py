"""Adds region fusion to Inductor, as a post-grad pass."""

from collections.abc import Callable
from contextlib import ExitStack

from torch.fx import Graph

from ... import _compat, _report
from ..._frontend.rewrite import fuse_graph
from ..._options import Options
from ..._runtime.region import region_for
from ..._targets import target_for
from ..._targets.extension import native
from .region_op import add_op_call, define_op


def fuse_post_grad(graph: Graph, options: Options) -> None:
    if _compat.inductor_writes_cpp_wrapper():
        _report.record([], [("graph", "a C++ wrapper cannot call regions")])
        return
    # Inductor plans this graph's memory, so a region must not overwrite its arguments.
    programs, declined = fuse_graph(graph, options, add_op_call, donate=False)
    regions = [region_for(program.to_json()) for program in programs]
    for device in {region.device for region in regions}:
        target_for(device).prefetch()
    _report.record(regions, declined)


def install(patches: ExitStack, options: Callable[[], Options]) -> None:
    # This imports Inductor, which fuse() does without.
    from ..._shared.passes import PackagePass, Stage, inductor_settings

    def settings() -> dict[str, PackagePass]:
        fusion = PackagePass(Stage.REGION_FUSION, fuse_post_grad, options())
        return {"post_grad_custom_post_pass": fusion}

    native()
    define_op()
    patches.enter_context(inductor_settings(settings))
