"""Adds region fusion to Inductor, as a post-grad pass."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch.fx import Graph, GraphModule, Node

from ... import _compat, _report
from ..._frontend.effects import is_view
from ..._frontend.rewrite import fuse_graph
from ..._options import Options
from ..._runtime.region import region_for
from ..._shared.patching import require, wrapped
from ..._targets import target_for
from ..._targets.extension import native
from ..safeguards import check_hooks, compile_safely, eagerly
from . import decomposed
from .region_op import add_op_call, define_ops


def fuse_post_grad(graph: Graph, options: Options) -> None:
    if _compat.inductor_writes_cpp_wrapper():
        _report.record([], [("graph", "a C++ wrapper cannot call regions")])
        return
    # Inductor plans this graph's memory, so a region must not overwrite its arguments.
    programs, declined, refused = fuse_graph(graph, options, add_op_call, donate=False)
    # Inductor's own code computes what eager refuses, and makes views that autograd cannot track.
    for node in (*refused, *_views_that_others_can_write(graph)):
        node.meta["should_fallback"] = True
    regions = [region_for(program.to_json()) for program in programs]
    for device in {region.device for region in regions}:
        target_for(device).prefetch()
    _report.record(regions, declined)


def _views_that_others_can_write(graph: Graph) -> list[Node]:
    """The steps to each output that is a view of an input, or of another output's memory."""
    chains = []
    for node in graph.output_node().all_input_nodes:
        chain = [node]
        while is_view(chain[-1]):
            chain.append(chain[-1].all_input_nodes[0])
        chains.append(chain)
    outputs_of = Counter(chain[-1] for chain in chains)
    shared = [
        chain for chain in chains if chain[-1].op == "placeholder" or outputs_of[chain[-1]] > 1
    ]
    return [view for chain in shared for view in chain[:-1]]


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
    try:
        with decomposed.checked_decompositions():
            return compile_safely(compile_graph, module, inputs)
    except decomposed.EagerRefusesError as refusal:
        return eagerly(module, str(refusal))


def install(patches: ExitStack, options: Callable[[], Options]) -> None:
    # This imports Inductor, which fuse() does without.
    from ..._shared.passes import PackagePass, Stage, inductor_settings

    def settings() -> dict[str, PackagePass]:
        fusion = PackagePass(Stage.REGION_FUSION, fuse_post_grad, options())
        return {"post_grad_custom_post_pass": fusion}

    native()
    check_hooks()
    require(*decomposed.HOOK)
    define_ops()
    compile_fx = require("torch._inductor.compile_fx")
    require("torch._inductor.compile_fx", "_compile_fx_main")
    patches.enter_context(wrapped(compile_fx, "_compile_fx_main", _compile_safely))
    patches.enter_context(inductor_settings(settings))
