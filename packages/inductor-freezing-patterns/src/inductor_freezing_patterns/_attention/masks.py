"""Decides whether a mask that is made from shapes alone hides nothing, or exactly the future."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from .. import _compat
from .._compat import example_of
from .._ledger import DeclinedError
from .._weights.recipes import real_tensors
from .dataflow import Dataflow, tensors_in
from .elements import Elements, ElementTracer
from .regions import Region, UndecidedError, as_expression

# Models write their dtype's lowest number for minus infinity. A score may outweigh a milder one.
HIDDEN = -1e30
MAX_EVALUATED_BYTES = 1 << 28


class Mask(enum.Enum):
    ALL_TRUE = "drop_mask"
    CAUSAL = "causal_mask"


class MaskReader:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._verdicts: dict[tuple[Any, ...], Mask | str] = {}

    def classify(self, mask: Node, attention: Node, queries: Any, keys: Any, scale: float) -> Mask:
        """The kind of mask for these lengths, whatever the sizes turn out to be, or decline."""
        nodes = self._flow.computation(mask, attention)
        key = (mask, nodes, as_expression(queries), as_expression(keys), HIDDEN * max(scale, 1))
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._classify(*key)
            except DeclinedError as reason:
                self._verdicts[key] = str(reason)
        verdict = self._verdicts[key]
        if isinstance(verdict, str):
            raise DeclinedError(verdict)
        return verdict

    def _classify(
        self, mask: Node, nodes: Sequence[Node], queries: Any, keys: Any, hidden: float
    ) -> Mask:
        example, tracer = example_of(mask), ElementTracer()
        with real_tensors():
            with example.fake_mode, _compat.python_dispatcher(), tracer:
                result = self._replay(nodes, example_of)[mask]
            if result.dtype != example.dtype or example.requires_grad:
                raise DeclinedError("the mask depends on autocast, or takes a gradient")
            region = Region(example.fake_mode.shape_env, _size_symbols(nodes, queries, keys))
            if verdict := _prove(tracer.elements(result), region, queries, keys, hidden):
                return verdict
            if not (isinstance(queries, int) and isinstance(keys, int) and _is_static(nodes)):
                raise DeclinedError("the mask is not known to be all true or causal at every size")
            if tracer.saw_uninitialised_memory or not _is_affordable(nodes):
                raise DeclinedError("the mask cannot be computed while compiling")
            return _inspect(self._replay(nodes, _stand_in)[mask], queries, keys, hidden)

    def _replay(self, nodes: Sequence[Node], outside: Callable[[Node], Any]) -> dict[Node, Any]:
        values: dict[Node, Any] = {}
        for node in nodes:
            if node in self._flow.passed_in:
                values[node] = values[self._flow.passed_in[node]]
            else:
                values[node] = run_node(node, lambda n: values[n] if n in values else outside(n))
        return values


def run_node(node: Any, lookup: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), lookup)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _prove(mask: Elements, region: Region, queries: Any, keys: Any, hidden: float) -> Mask | None:
    outer = []
    for size in mask.shape[:-2]:
        region, index = region.along([0], [size - 1])
        outer.append(index)
    region, row = region.along([0], [queries - 1])

    def is_everywhere(visible: bool, lowest: list[Any], highest: list[Any]) -> bool:
        part, column = region.along(lowest, highest)
        try:
            value = mask.broadcast(part, (*outer, row, column))
        except (UndecidedError, RecursionError):
            return False
        if mask.dtype == torch.bool:
            return value is visible
        return value == 0 if visible else value <= hidden

    if is_everywhere(True, [0], [keys - 1]):
        return Mask.ALL_TRUE
    if is_everywhere(True, [0], [row, keys - 1]) and is_everywhere(False, [row + 1], [keys - 1]):
        return Mask.CAUSAL
    return None


def _size_symbols(nodes: Sequence[Node], *lengths: Any) -> frozenset[Any]:
    """The symbols that are the size of some tensor, unlike an integer that the caller passed."""
    shapes = (tensor.shape for node in nodes for tensor in tensors_in(node))
    sizes = [*lengths, *(as_expression(size) for shape in shapes for size in shape)]
    sums = [sympy.Add.make_args(size) for size in sizes]
    return frozenset(
        term for terms in sums if _only_grows(terms) for term in terms if term.is_Symbol
    )


def _only_grows(terms: Sequence[Any]) -> bool:
    """Whether no term can cancel another, so that each is about as small as their sum."""
    return all(term.is_number or term.is_nonnegative for term in terms)


def _is_static(nodes: Sequence[Node]) -> bool:
    involved = {*nodes, *(source for node in nodes for source in node.all_input_nodes)}
    leaves = _compat.tree_leaves([example_of(node) for node in involved])
    symbolic = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return not has_free_symbols([leaf for leaf in leaves if isinstance(leaf, symbolic)])


def _is_affordable(nodes: Sequence[Node]) -> bool:
    return all(
        tensor.device.type in ("cpu", "cuda")
        and tensor.untyped_storage().nbytes() <= MAX_EVALUATED_BYTES
        for node in nodes
        for tensor in tensors_in(node)
    )


def _stand_in(node: Node) -> Any:
    """A real value for a size, or for a tensor whose elements are not read."""
    example = example_of(node)
    if isinstance(example, torch.Tensor):
        return torch.zeros((), dtype=example.dtype, device=example.device).expand(example.shape)
    return int(example) if isinstance(example, torch.SymInt) else example


def _inspect(mask: torch.Tensor, queries: int, keys: int, limit: float) -> Mask:
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    visible = mask if mask.dtype == torch.bool else mask == 0
    hidden = ~mask if mask.dtype == torch.bool else mask.double() <= limit
    if visible.all():
        return Mask.ALL_TRUE
    if queries * keys <= MAX_EVALUATED_BYTES:
        past = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
        if torch.where(past, visible, hidden).all():
            return Mask.CAUSAL
    raise DeclinedError("the mask is neither all true nor causal")
