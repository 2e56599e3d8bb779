"""Adds nodes to a traced graph, with the example values that later passes expect."""

from contextlib import nullcontext
from typing import Any

import sympy
import torch
from torch.fx import Node, Proxy
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer

from .. import _compat
from .._planning.requests import example

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default

# These describe one node's own values; the rest of its metadata says where it came from.
_OWN_METADATA = ("val", "tensor_meta", "eager_input_vals", "unbacked_bindings")


class Builder:
    """Inserts nodes before ``anchor`` that inherit ``origin``'s source and checkpoint region."""

    def __init__(self, origin: Node, anchor: Node | None = None) -> None:
        self._anchor = anchor or origin
        self._graph = origin.graph
        self._inherited = {k: v for k, v in origin.meta.items() if k not in _OWN_METADATA}
        examples = _compat.tree_leaves(example(origin))
        modes = (value.fake_mode for value in examples if isinstance(value, _compat.FakeTensor))
        self._fake_mode = next(modes, nullcontext())

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        args = map_aggregate(args, self._as_argument)
        with self._graph.inserting_before(self._anchor):
            node = self._graph.call_function(target, args, kwargs)
        node.meta.update(self._inherited)
        self._evaluate(node)
        return node

    def convert(self, value: Node, dtype: torch.dtype) -> Node:
        if example(value).dtype == dtype:
            return value
        return self.call(CONVERT, value, dtype)

    def conform(self, value: Node, wanted: torch.Tensor) -> Node:
        """Give ``value`` the dtype and strides of the tensor that it replaces."""
        value = self.convert(value, wanted.dtype)
        strides = zip(example(value).stride(), wanted.stride(), strict=True)
        if all(_compat.statically_known_true(ours == theirs) for ours, theirs in strides):
            return value
        layout = list(wanted.shape), list(wanted.stride())
        blank = self.call(
            aten.empty_strided.default, *layout, dtype=wanted.dtype, device=wanted.device
        )
        return self.call(aten.copy.default, blank, value)

    def _evaluate(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._example_in_mode)
        with self._fake_mode, _compat.enable_python_dispatcher():
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        if torch.Tag.needs_exact_strides in getattr(node.target, "tags", ()):
            node.meta["eager_input_vals"] = args, kwargs

    def _example_in_mode(self, node: Node) -> Any:
        value = example(node)
        if isinstance(value, _compat.FakeTensor) and value.fake_mode is not self._fake_mode:
            # Tracing with real tensors gives every node a fake mode of its own.
            with self._fake_mode:
                return torch.empty_strided(
                    value.shape, value.stride(), dtype=value.dtype, device=value.device
                )
        return value

    def _as_argument(self, value: Any) -> Any:
        """Compute a symbolic size from the graph's inputs, so that it is ready anywhere."""
        if not isinstance(value, torch.SymInt):
            return value
        expression = value.node.expr
        if expression.is_number:
            return int(expression)
        tracer = GraphAppendingTracer(self._graph)
        before = self._anchor.prev
        with self._graph.inserting_before(self._anchor):
            symbols = sorted(expression.free_symbols, key=str)
            known = {symbol: Proxy(self._source_of(symbol), tracer) for symbol in symbols}
            result = _compat.sympy_interp(_compat.PythonReferenceAnalysis, known, expression)
        added = before.next
        while added is not self._anchor:
            added.meta = {
                key: self._inherited[key] for key in ("partitioner_tag",) if key in self._inherited
            }
            self._evaluate(added)
            added = added.next
        return result.node

    def _source_of(self, symbol: sympy.Symbol) -> Node:
        def is_symbol(size: Any) -> bool:
            return isinstance(size, torch.SymInt) and size.node.expr == symbol

        for node in self._graph.nodes:
            if node is self._anchor:
                break
            value = node.meta.get("val")
            if is_symbol(value):
                return node
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                for read, sizes in (
                    (aten.sym_size.int, value.shape),
                    (aten.sym_stride.int, value.stride()),
                ):
                    for dimension, size in enumerate(sizes):
                        if is_symbol(size):
                            return self._graph.call_function(read, (node, dimension))
                if is_symbol(value.storage_offset()):
                    return self._graph.call_function(aten.sym_storage_offset.default, (node,))
        raise LookupError(f"no node before {self._anchor.name} gives the size {symbol}")
