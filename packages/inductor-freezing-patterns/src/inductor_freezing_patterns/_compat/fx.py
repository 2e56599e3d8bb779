"""FX graphs, their fake values and their symbolic sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .lookup import hook

stable_topological_sort = hook("_inductor.pattern_matcher", "stable_topological_sort")
tree_leaves = hook("utils._pytree", "tree_leaves")
bound_expression = hook("utils._sympy.value_ranges", "bound_sympy")
value_range = hook("utils._sympy.value_ranges", "ValueRanges")
trace_forward = hook("_inductor.pattern_matcher", "fwd_only")
new_fake_mode = hook("_subclasses.fake_tensor", "FakeTensorMode")

_constant_folder = hook("_inductor.constant_folding", "ConstantFolder")
_cse = hook("_functorch.compile_utils", "fx_graph_cse")
_detect_fake_mode = hook("_guards", "detect_fake_mode")
_fake_tensor_prop = hook("_inductor.compile_fx", "fake_tensor_prop")
_replace_with_constant = hook("_inductor.constant_folding", "replace_node_with_constant")
_view_to_reshape = hook("_inductor.fx_passes.post_grad", "view_to_reshape")
_virtualized = hook("_inductor.virtualized", "V")


def is_erased(node: Node) -> bool:
    return node._erased


def canonicalize(gm: GraphModule) -> None:
    _view_to_reshape(gm)
    gm.graph.eliminate_dead_code()
    gm.graph = _cse(gm.graph)


def current_fake_mode(values: Any) -> Any:
    return _detect_fake_mode(values) or _virtualized.get().fake_mode


def propagate_fakes(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
    """Give every node a fake value, and return their mode."""
    with torch.no_grad():
        return _fake_tensor_prop(gm, example_inputs, True)


def add_frozen_constant(gm: GraphModule, tensor: torch.Tensor) -> Node:
    """A ``get_attr`` node at the insertion point, named and marked as Inductor's caches expect."""
    graph: Graph = gm.graph
    stand_in = graph.create_node("call_function", torch.empty, name="folded")
    following = stand_in.next
    _replace_with_constant(gm, stand_in, tensor)
    return following.prev


def kept_for_quantized_kernels(gm: GraphModule) -> Callable[[Node], bool]:
    """Tells the dequantisations that Inductor wants to see unfolded."""
    return _constant_folder(gm).is_impure


def hint(size: Any) -> Any:
    """A size in the call that is being compiled, or None if it depends on data. Adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def fixed_value(number: Any) -> Any:
    """A symbolic float as a number, if the graph has been specialised to it."""
    is_fixed = isinstance(number, torch.SymFloat) and number.node.expr.is_number
    return float(number.node.expr) if is_fixed else number


def is_literal(node: Node) -> bool:
    """Whether a ``get_attr`` node holds a tensor that the traced code wrote out."""
    return str(node.target).startswith("_tensor_constant")
