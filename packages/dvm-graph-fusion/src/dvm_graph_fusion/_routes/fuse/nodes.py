"""The nodes of a recorded graph: what their ``meta`` says, and the few targets that are not ATen's.

- ``val``: a ``Description``; a list, for several results; or a number.
- ``offset``: where a tensor starts in its storage.
- ``memory``: a number that tensors with one storage share.
- ``grad_mode``, ``requires_grad``: as they were in the recording.
- ``same``: for the result of an in-place op, the operand that it is.
- ``read``: the ``repr`` of the value that Python took from it.
- ``commit``: it copies the last value of a written input into that input, which ``is_written``.
- ``is_idle``: such a copy, where a region is sure to have written into the input itself.
- ``is_unversioned``: it is written as BatchNorm does, without autograd's count of writes.
- ``is_persistent``: an input that is not an argument, such as a weight.
- ``is_caught``: it may fail, and the user's code may catch that.
- ``in_place``: the op that it was before it was made functional, if that has another derivative.
- ``is_backward``: which half of a joint graph it is in.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ... import _compat
from ..._frontend import effects
from ..._frontend.rules import RULES
from ..._frontend.rules.resizing import LINEAR

aten = torch.ops.aten

BATCH_NORM_TRAINING = aten._native_batch_norm_legit_functional.default
BATCH_NORM_INFERENCE = aten._native_batch_norm_legit_no_training.default
# Of the ops with a rule, only these can fail for some values. Lowering each node to find that out
# would slow a recording down, so the rules' tests compare these lists with their programs.
_FAILING_ON_FLOATS = (
    "binary_cross_entropy",
    # These are in range by design, but the machines check their places as they do any index.
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *(f"{name}{half}" for name in LINEAR for half in ("", "_backward")),
)
_FAILING_ON_INTEGERS = (
    *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
    *("floor_divide", "remainder", "fmod", "div", "scatter", "scatter_add"),
    *("embedding", "index_select", "index", "_unsafe_index", "take", "gather"),
    *("index_copy", "index_put"),
)

new_memory = itertools.count().__next__


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike ``detach``, it does not share the count of writes by which autograd checks."""
    return tensor.data


def draw(op: Any, shape: Any, strides: Any, dtype: Any, device: Any, *args: Any) -> torch.Tensor:
    """An in-place random op on new memory. Its out-of-place form may fill it in another order."""
    return op(torch.empty_strided(shape, strides, dtype=dtype, device=device), *args)


def _on_copy(op: Any, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return op(target.clone(), *args, **kwargs)


def under_autograd(node: Node) -> Any:
    """What to call for it, so that autograd saves, and refuses, what it does in eager."""
    op = aten.copy_.default if node.target is aten.copy.default else node.meta.get("in_place")
    return node.target if op is None else functools.partial(_on_copy, op)


def viewed(node: Node) -> Node | None:
    """For a view, the node that it is made from."""
    if node.op == "call_function" and (node.target is data_of or effects.is_view(node)):
        return node.args[0]  # type: ignore[return-value]
    return None


def root_of(node: Node) -> Node:
    while (parent := viewed(node)) is not None:
        node = parent
    return node


def is_random(node: Node) -> bool:
    if node.target is draw:
        return True
    if not effects.is_random(node.target):
        return False
    names = [argument.name for argument in _compat.schema_of(node.target).arguments]
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    return "dropout_p" not in names or bool(given.get("dropout_p"))  # Attention, mostly.


def may_fail(node: Node) -> bool:
    """For some values, with the layouts that did not."""
    if viewed(node) is not None or node.target is operator.getitem:
        return False
    name = effects.op_name(node)
    if name not in RULES or name.split(".")[1] in _FAILING_ON_FLOATS:
        return True
    operands = [operand.meta["val"] for operand in node.all_input_nodes]
    has_integers = any(
        not getattr(x, "torch_dtype", torch.float).is_floating_point for x in operands
    )
    return has_integers and name.split(".")[1] in _FAILING_ON_INTEGERS


def parts_of(node: Node) -> list[Node]:
    """The nodes that pick its results, if it has several."""
    return [user for user in node.users if user.target is operator.getitem]


def add_node(graph: Graph, target: Callable[..., Any], args: Any, kwargs: Any = None) -> Node:
    """FX takes longer to think of a name and to look through the arguments than to make a node."""
    node = graph.create_node("call_function", target, name="n")
    node.args = tuple(args)
    if kwargs:
        node.kwargs = kwargs
    return node


def copy_nodes(graph: Graph, nodes: Iterable[Node], copies: MutableMapping[Node, Node]) -> None:
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = add_node(graph, node.target, args, kwargs)  # type: ignore[arg-type]
        copies[node].meta = node.meta.copy()


def subgraph(inputs: Iterable[Node], nodes: Iterable[Node]) -> tuple[Graph, dict[Node, Node]]:
    """A new graph that has no output yet, and the copy of each node in it."""
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(f"n{len(graph.nodes)}")
        copies[node].meta = node.meta.copy()
    copy_nodes(graph, nodes, copies)
    return graph, copies
