"""Lowers FX nodes to a program. A node is supported exactly when it can be lowered alone."""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .. import _compat
from .._ir.builder import Term
from .._ir.errors import DeclinedError
from .._ir.program import Output, Program, Value
from .._ir.sizes import product
from .._targets import Target, target_for
from .._targets.target import Candidate
from .call import Call
from .description import Description, describe
from .effects import before_views, op_name
from .node_builder import GraphBuilder
from .rules import RULES, Role
from .rules.operands import RefusedError, check_operands


class Support(NamedTuple):
    role: Role
    target: Target
    operands: tuple[Node, ...]
    """The nodes whose values it reads, which may be in the same region."""
    outside: tuple[Node, ...] = ()
    """Those that it reads and that must exist before the region starts."""
    stored_first: tuple[Node, ...] = ()
    """Of its operands, those that may only be views of what exists then."""
    may_fail: bool = False

    def with_nodes(self, others: Mapping[Node, Node]) -> "Support":
        operands, outside, stored_first = (
            tuple(others[node] for node in side)
            for side in (self.operands, self.outside, self.stored_first)
        )
        return Support(self.role, self.target, operands, outside, stored_first, self.may_fail)

    @property
    def needed_before(self) -> tuple[Node, ...]:
        return self.outside + tuple(map(before_views, self.stored_first))


class Lowering:
    def __init__(self, graph: Graph, denied: Collection[str], may_overwrite: bool = True) -> None:
        self.denied, self.may_overwrite = denied, may_overwrite
        self.describe = functools.cache(describe)
        self.symbols = _symbol_sources(graph)
        self._known: dict[Any, Any] = {}

    def support(self, node: Node) -> Support:
        """Raises ``DeclinedError`` for a node that must stay with PyTorch."""
        rule = RULES.get(op_name(node))
        if not _is_recorded(node) or (rule and rule.looks_back):
            return self._support(node)
        # A model's layers ask the same questions.
        operands = node.all_input_nodes
        arguments = repr(map_arg((node.args, node.kwargs), lambda n: (operands.index(n), "node")))
        results = self._results(node) if rule else []
        key = (node.target, arguments, *results, *map(self.describe, operands))
        if key not in self._known:
            self._known[key] = self._support(node), operands
        known, known_operands = self._known[key]
        return known.with_nodes(dict(zip(known_operands, operands, strict=True)))

    def _support(self, node: Node) -> Support:
        name = op_name(node)
        if name in self.denied:
            raise DeclinedError("denied by the deny option")
        if name not in RULES:
            raise DeclinedError("no rule for this op")
        if RULES[name].overwrites and not self.may_overwrite:
            raise DeclinedError("a write that Inductor can do in place")
        if "stream" in node.meta.get("custom", ()):
            raise DeclinedError("assigned to a stream")
        results = [result for result in self._results(node) if result is not None]
        if not results:
            raise DeclinedError("no tensor result is known")
        builder = GraphBuilder(target_for(results[0].device), self.symbols, self.describe)
        builder.target.check_available()
        role = RULES[name].role
        for result in results:
            builder.shape(result.check().strides)
            if role in (Role.WORK, Role.PRODUCT, Role.STENCIL) and not result.is_dense:
                raise DeclinedError("a result that is not dense in memory")
        if not RULES[name].moves:
            _check_arithmetic([*results, *map(self.describe, node.all_input_nodes)])
        check_operands(Call(builder, node, self._results(node)), RULES[name].takes)
        self._lower(builder, node)
        builder.target.check(_candidate(builder, results))
        return _support(builder, role)

    def program(
        self, target: Target, members: Sequence[Node], outputs: Sequence[Node]
    ) -> tuple[Program, list[Node]]:
        """The program of some supported nodes, in graph order, and the nodes to call it with."""
        builder = GraphBuilder(target, self.symbols, self.describe)
        stored = set(outputs)
        for node in members:
            if node.target is operator.getitem:
                parent, index = node.args
                builder.lowered[node] = builder.lowered[parent][index]  # type: ignore[index]
            else:
                self._lower(builder, node)
            # Users inside the region see the same rounded value as users outside it.
            if node in stored:
                builder.lowered[node] = builder.lowered[node].to(self.describe(node).dtype)
        results = [
            Output(builder.lowered[node].position, builder.shape(self.describe(node).strides))
            for node in outputs
        ]
        origins = tuple(op_name(node) for node in members if node.target is not operator.getitem)
        return Program(str(target.device), *builder.finish(results), origins), builder.arguments

    def _results(self, node: Node) -> list[Description | None]:
        """None stands for a result that is absent or unused."""
        described = self.describe(node)
        if not isinstance(described, list):
            return [described if isinstance(described, Description) else None]
        if any(user.target is not operator.getitem for user in node.users):
            raise DeclinedError("its results are used as a whole")
        picked: list[Any] = [user.args[1] for user in node.users if user.users]
        used = {index % len(described) for index in picked}
        is_view = RULES[op_name(node)].role == Role.VIEW
        return [result if is_view or n in used else None for n, result in enumerate(described)]

    def _lower(self, builder: GraphBuilder, node: Node) -> None:
        results = self._results(node)
        lowered = RULES[op_name(node)].lower(
            Call(builder, node, results), *node.args, **node.kwargs
        )
        terms = [lowered] if isinstance(lowered, Term) else lowered
        fitted = [r and _fitted(builder, term, r) for term, r in zip(terms, results, strict=True)]
        builder.lowered[node] = fitted[0] if isinstance(lowered, Term) else fitted


def _check_arithmetic(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Description) and not value.dtype.has_arithmetic:
            raise RefusedError(f"arithmetic in {value.dtype}")


def _is_recorded(node: Node) -> bool:
    """Its operands are described by plain numbers, and not by fake tensors."""
    operands = node.all_input_nodes
    return bool(operands) and all(type(n.meta.get("val")) is Description for n in operands)


def _candidate(builder: GraphBuilder, results: Sequence[Description]) -> Candidate:
    values = builder.values
    strides = {
        matrix: builder.shape(builder.describe(builder.node_of(values[matrix])).strides)
        for value in values
        if value.op == "matmul"
        for matrix in value.args[:2]
    }
    return Candidate(values, strides, [result.dtype for result in results])


def _support(builder: GraphBuilder, role: Role) -> Support:
    """Of the one node that the builder holds."""
    values = builder.values
    multiplied = [values[arg] for value in values if value.op == "matmul" for arg in value.args]
    if role == Role.PRODUCT and (builder.has_fast_product or not multiplied):
        role = Role.WORK
    elif _is_widening(values):
        role = Role.WIDENING
    passed = [value for value in values if value.op in ("tensor", "scalar")]
    must_exist = [value for value in passed if value.op == "scalar" or role == Role.STENCIL]
    outside = tuple(map(builder.node_of, must_exist + multiplied))
    operands = tuple(node for node in map(builder.node_of, passed) if node not in outside)
    may_fail = any(value.may_fail for value in values)
    return Support(role, builder.target, operands, outside, tuple(builder.stored_first), may_fail)


def _is_widening(values: Sequence[Value]) -> bool:
    steps = [value for value in values if value.op != "symbol"]
    if [step.op for step in steps] != ["tensor", "cast"]:
        return False
    return steps[0].dtype.is_reduced and steps[1].dtype is steps[0].dtype.computed_in


def _fitted(builder: GraphBuilder, term: Term, result: Description) -> Term:
    """Rules keep reduced dims, and may leave a broadcast undone."""
    if term.dtype not in (result.dtype, result.dtype.computed_in):
        raise DeclinedError(f"a {term.dtype} computation with a {result.dtype} result")
    shape = builder.shape(result.shape)
    return term.reshape(shape) if product(shape) == product(term.shape) else term.expand(shape)


def _symbol_sources(graph: Graph) -> dict[Any, Node]:
    """A node for each size symbol of the graph's inputs; one is added where there is none."""

    def symbols(values: Iterable[Any]) -> Iterable[tuple[int, Any, Any]]:
        for number, value in enumerate(values):
            is_symbol = isinstance(value, torch.SymInt) and value.node.expr.is_Symbol
            if is_symbol and value.node.hint is not None and _compat.statically_true(value >= 0):
                yield number, value.node.expr, value

    inputs = graph.find_nodes(op="placeholder")
    values = [node.meta.get("val") for node in inputs]
    sources = {symbol: inputs[number] for number, symbol, _ in symbols(values)}
    for node, value in zip(inputs, values, strict=True):
        if isinstance(value, torch.Tensor) and not value.is_nested:
            for dim, symbol, size in symbols(value.shape):
                if symbol not in sources:
                    with graph.inserting_after(inputs[-1]):
                        sources[symbol] = graph.call_function(
                            torch.ops.aten.sym_size.int, (node, dim)
                        )
                    sources[symbol].meta["val"] = size
    return sources
