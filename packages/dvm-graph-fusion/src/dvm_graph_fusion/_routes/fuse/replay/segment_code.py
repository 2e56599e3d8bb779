"""Turns the graph of a segment into a function, which takes a list of inputs and empties it."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from .... import _compat, _report
from ...._frontend.rewrite import fuse_graph
from ...._options import Options
from ...graph_function import add_region_call, generate
from .. import nodes
from .cuda_graphs import maybe_captured
from .segments import Segment

aten = torch.ops.aten

Run = Callable[[list[Any]], Any]


def fused_code(graph: Graph, options: Options, inputs_are_guarded: bool = True) -> Run:
    declined = fuse_graph(graph, options, add_region_call, donate=True).declined
    source = generate(graph, None, inputs_are_guarded)
    _report.record(source.regions, declined)
    run = source.load()
    return maybe_captured(run, graph) if options.cuda_graphs else run


def plain_code(segment: Segment, spoiled: Collection[Node] = ()) -> Run:
    """PyTorch's own ops, each in the grad mode that it was recorded in, which is left changed."""
    graph, copies = nodes.subgraph(segment.inputs, ())
    grad_mode = None
    for node in segment.nodes:
        if node.meta["grad_mode"] != grad_mode:
            grad_mode = node.meta["grad_mode"]
            nodes.add_node(graph, _compat.set_grad_enabled, (grad_mode,))
        if node.target is nodes.BATCH_NORM_TRAINING:  # Autograd saves statistics that will change.
            statistics: Any = node.args[3:5]
            data = {n: nodes.add_node(graph, nodes.data_of, (copies[n],)) for n in statistics}
            nodes.copy_nodes(graph, [node], ChainMap(data, copies))
            copies[node] = data[node]
        else:
            nodes.copy_nodes(graph, [node], copies)
            copies[node].target = nodes.under_autograd(node)
        if node.target is aten._unsafe_view.default and not node.meta.get("requires_grad"):
            # It is written as a true view, to which autograd would restrict writes.
            copies[node] = nodes.add_node(graph, aten.detach.default, (copies[node],))
    for node in spoiled:
        nodes.add_node(graph, torch.autograd.graph.increment_version, (copies[node],))
    graph.output([copies[node] for node in results_of(segment)])
    return generate(graph, None, inputs_are_guarded=False, for_autograd=True).load()


def results_of(segment: Segment) -> Iterable[Node]:
    return segment.outputs if segment.read is None else [*segment.outputs, segment.read]
