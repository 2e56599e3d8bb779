"""Builds a program whose arguments and sizes come from the nodes of an FX graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Node

from .._ir import sizes
from .._ir.builder import Builder, Term
from .._ir.dtypes import INT64, DType
from .._ir.errors import DeclinedError
from .._ir.program import Value
from .._ir.sizes import Shape, Size
from .._targets import Target
from .description import Description

_SIZE_FUNCTIONS = {
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Max": "max",
    "Min": "min",
}


class GraphBuilder(Builder):
    def __init__(
        self, target: Target, symbols: Mapping[Any, Node], describe: Callable[[Node], Any]
    ) -> None:
        super().__init__()
        self.target = target
        self.symbols = symbols
        """The node that gives each symbol of the graph's sizes."""
        self.describe = describe
        self.arguments: list[Node] = []
        self.lowered: dict[Node, Any] = {}
        """The term, or terms, of each node inside the region."""
        self.stored_first: list[Node] = []
        """Operands that an earlier region must compute, though this one may make their views."""
        self.has_fast_product = False
        """Whether it has one that the target does faster than PyTorch would."""
        self.known_sums: dict[tuple[int, ...], Term] = {}
        """By a value's position and then the dims: its sum, where that takes no pass over it."""
        self._passed: dict[tuple[str, Node, DType], Term] = {}

    def argument(self, op: str, node: Node, shape: Shape, dtype: DType, *attr: str) -> Term:
        if (op, node, dtype) not in self._passed:
            value = Value(op, (), shape, dtype, (len(self.arguments), *attr))
            self._passed[op, node, dtype] = self.add(value)
            self.arguments.append(node)
        return self._passed[op, node, dtype]

    def node_of(self, argument: Value) -> Node:
        return self.arguments[argument.attr[0]]

    def tensor_argument(self, node: Node) -> Term:
        description: Description = self.describe(node).check()
        if description.device != self.target.device:
            raise DeclinedError("tensors on different devices")
        return self.argument("tensor", node, self.shape(description.shape), description.dtype)

    def shape(self, given: Sequence[Any]) -> Shape:
        return tuple([size if type(size) is int else self.size(size) for size in given])

    def size(self, given: Any) -> Size:
        """From an int, a SymInt or a node that gives one."""
        number = self.describe(given) if isinstance(given, Node) else given
        return number if isinstance(number, int) else self._from_sympy(number.node.expr)

    def _from_sympy(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            if expr not in self.symbols:
                raise DeclinedError("a size that depends on data, or may be negative")
            return sizes.argument(
                *self.argument("symbol", self.symbols[expr], (), INT64).value.attr
            )
        name = _SIZE_FUNCTIONS.get(type(expr).__name__)
        is_power = expr.is_Pow and expr.exp.is_Integer and expr.exp > 0
        if not (expr.is_Add or expr.is_Mul or is_power or (name and len(expr.args) == 2)):
            raise DeclinedError(f"a size that uses {type(expr).__name__}")
        parts = [self._from_sympy(arg) for arg in expr.args]
        if name:
            return sizes.function(name, *parts)
        if is_power:
            return sizes.product([parts[0]] * int(expr.exp))
        return sum(parts) if expr.is_Add else sizes.product(parts)
