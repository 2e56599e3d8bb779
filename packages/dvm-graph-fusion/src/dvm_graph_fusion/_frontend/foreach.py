"""Takes the ``_foreach`` ops apart, so that all the steps for one tensor can share a kernel."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from .._ir.errors import DeclinedError
from .effects import op_name, writes
from .lowering import Lowering

_PREFIX = "aten._foreach_"
# By the list op's name: the op for one tensor with tensors, and with a number.
_FOR_ONE = {
    **{name: (f"{name}.Tensor",) * 2 for name in ("add", "sub", "mul", "div")},
    **dict.fromkeys(("clamp_min", "maximum"), ("clamp_min.Tensor", "clamp_min.default")),
    **dict.fromkeys(("clamp_max", "minimum"), ("clamp_max.Tensor", "clamp_max.default")),
    "pow": ("pow.Tensor_Tensor", "pow.Tensor_Scalar"),
    "lerp": ("lerp.Tensor", "lerp.Scalar"),
    "zero": ("zeros_like.default",) * 2,
}


def is_listed(node: Node) -> bool:
    return "listed" in node.meta


def expand_lists(graph: Graph, denied: Collection[str]) -> None:
    """One that has a member which cannot be fused stays whole, with ATen's kernel for lists."""
    found = [n for n in graph.nodes if op_name(n).startswith(_PREFIX) and not writes(n.target)]
    if not found:
        return
    lowering = Lowering(graph, denied)
    for node in found:
        picks = list(node.users)
        if any(pick.target is not operator.getitem for pick in picks):
            continue
        members: list[Node] = []
        try:
            with graph.inserting_before(node):
                for pick in picks:
                    members.append(graph.call_function(*_call_for_one(node, pick.args[1])))
                    members[-1].meta.update(pick.meta, listed=True)
                    lowering.support(members[-1])
        except (DeclinedError, TypeError):  # A list op may take arguments that its member does not.
            for member in members:
                graph.erase_node(member)
            continue
        for pick, member in zip(picks, members, strict=True):
            pick.replace_all_uses_with(member)
            graph.erase_node(pick)
        graph.erase_node(node)


def _call_for_one(node: Node, number: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    name, overload = op_name(node).removeprefix(_PREFIX).split(".")
    args = [arg[number] if isinstance(arg, list | tuple) else arg for arg in node.args]
    kwargs = dict(node.kwargs)
    if overload == "ScalarAndTensor":
        chosen = f"{name}.Scalar"
    elif name in ("addcmul", "addcdiv"):
        if overload == "Tensor":
            raise DeclinedError("factors in a tensor")
        chosen = f"{name}.default"
        kwargs.update(zip(["value"], args[3:], strict=False))
        del args[3:]
    elif name == "norm":
        chosen = "linalg_vector_norm.default"
        kwargs.update(zip(["dtype"], args[2:], strict=False))
        del args[2:]
    else:
        chosen = _FOR_ONE.get(name, (f"{name}.default",) * 2)[overload.startswith("Scalar")]
    try:
        return operator.attrgetter(chosen)(torch.ops.aten), tuple(args), kwargs
    except AttributeError:
        raise DeclinedError("no op for one tensor") from None
