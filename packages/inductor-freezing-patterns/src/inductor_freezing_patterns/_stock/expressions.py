"""What a piece of an ATen graph computes, in a form in which equal computations compare equal."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from .. import _compat

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)
REDUCTIONS = (aten.amax.default, aten.sum.dim_IntList, aten.any.dim, aten.any.dims)
CAST = torch.ops.prims.convert_element_type.default


class Expressions:
    """Numbers the values of any graphs. Sizes count as they are in the call being compiled."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._forms: list[tuple[Any, ...]] = []

    def number(self, node: Node, inputs: Mapping[Node, str]) -> int:
        known = {source: self._intern("input", name) for source, name in inputs.items()}
        return self._of(node, known)

    def _intern(self, *form: Any) -> int:
        if form not in self._numbers:
            self._numbers[form] = len(self._forms)
            self._forms.append(form)
        return self._numbers[form]

    def _of(self, node: Any, known: dict[Node, int]) -> int:
        if node not in known:
            known[node] = self._compute(node, known)
        return known[node]

    def _compute(self, node: Any, known: dict[Node, int]) -> int:
        value = node.meta["val"]
        if node.op != "call_function":
            return self._intern("outside", node)
        if node.target in (*COPIES, *RESHAPES, aten.expand.default, aten.permute.default, CAST):
            source, before = self._of(node.args[0], known), node.args[0].meta["val"]
            if node.target is aten.permute.default:
                return self._permuted(source, [dim % value.dim() for dim in node.args[1]])
            if (shape_of(before), before.dtype) == (shape_of(value), value.dtype):
                return source
            if node.target in RESHAPES:
                return self._reshaped(source, shape_of(before), shape_of(value))
            return self._intern(node.target, source, shape_of(value), value.dtype)
        if node.target in REDUCTIONS:
            dims = node.args[1] if isinstance(node.args[1], list | tuple) else [node.args[1]]
            reduced = frozenset(dim % node.args[0].meta["val"].dim() for dim in dims)
            return self._intern(node.target, self._of(node.args[0], known), reduced, value.dtype)
        if _compat.is_random(node.target):
            return self._intern("random", shape_of(value))

        def operand(argument: Any) -> Any:
            if not isinstance(argument, Node):
                return float(argument) if type(argument) is int else argument
            if isinstance(argument.meta["val"], torch.SymInt | int):
                return float(_compat.hint(argument.meta["val"]))
            return f"%{self._of(argument, known)}"

        keywords = {k: v for k, v in node.kwargs.items() if k not in ("layout", "pin_memory")}
        operands = map_aggregate((node.args, sorted(keywords.items())), operand)
        return self._intern(node.target, repr(operands))

    def _permuted(self, source: int, order: list[int]) -> int:
        if self._forms[source][0] == "permute":
            _, source, earlier = self._forms[source]
            order = [earlier[dim] for dim in order]
        return source if order == sorted(order) else self._intern("permute", source, tuple(order))

    def _reshaped(self, source: int, before: tuple[int, ...], after: tuple[int, ...]) -> int:
        if self._forms[source][0] == "reshape":
            _, source, before, _ = self._forms[source]
        return source if before == after else self._intern("reshape", source, before, after)


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(_compat.hint, tensor.shape))
