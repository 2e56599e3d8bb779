"""Finds keys and values whose heads are repeated only to match the queries'."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from .._compat import example_of
from .._ledger import DeclinedError
from .dataflow import Dataflow, name_of
from .regions import as_expression

ATTENTION = "scaled_dot_product_attention"
HEAD_AXIS = 1


@dataclass(frozen=True)
class RepeatedHeads:
    """``source``, less ``spare_axis`` if any and put in ``order``, has each head once."""

    source: Node
    spare_axis: int | None
    order: tuple[int, ...]
    repeats: Any
    path: tuple[Node, ...]

    def check_unchanged(self, flow: Dataflow, attention: Node) -> None:
        """The attention is to read the source itself, and later than the repetition did."""
        start = self.path[-1]
        if any(flow.is_written(node, start, attention) for node in (*self.path, self.source)):
            raise DeclinedError("the keys or values are written to after they are repeated")
        if flow.changes_grad_mode(start, attention):
            raise DeclinedError("the keys or values are repeated in another grad mode")
        if example_of(self.source).requires_grad:
            users = {user for node in self.path for user in node.users} - set(self.path)
            if any(name_of(user) not in (ATTENTION, "size") for user in users):
                raise DeclinedError("the gradient of the repeated keys or values may be wanted")

    def needs_copy(self, flow: Dataflow, attention: Node) -> bool:
        """Whether backward would read the source, where eager saves a copy that nobody writes."""
        if not example_of(attention).requires_grad:
            return False
        return flow.is_seen_outside(self.source) or flow.is_written(self.source, attention)


def find_repeated_heads(node: Any) -> RepeatedHeads | None:
    path, order = [], [0, 1, 2, 3]
    while isinstance(node, Node) and node.args and _shape(node, rank=4):
        path.append(node)
        name, source = name_of(node), node.args[0]
        if name in ("transpose", "permute"):
            if not (moved := _permutation(node)):
                return None
            order = [moved[axis] for axis in order]
        elif name != "contiguous":
            found = _repetition(node, order[HEAD_AXIS], path)
            return found and RepeatedHeads(*found[:2], tuple(order), found[2], tuple(path))
        node = source
    return None


def _shape(node: Any, rank: int) -> list[Any] | None:
    shape = getattr(example_of(node), "shape", ()) if isinstance(node, Node) else ()
    return list(map(as_expression, shape)) if len(shape) == rank else None


def _permutation(node: Any) -> list[int] | None:
    dims = node.args[1] if len(node.args) == 2 else node.args[1:]
    if node.kwargs or not all(isinstance(dim, int) for dim in dims):
        return None
    if name_of(node) == "permute":
        return [dim % 4 for dim in dims]
    order = [0, 1, 2, 3]
    order[dims[0]], order[dims[1]] = order[dims[1]], order[dims[0]]
    return order


def _repetition(node: Any, axis: int, path: list[Node]) -> tuple[Node, int | None, Any] | None:
    """The source, its spare axis and the count, if the node repeats each head in a row."""
    name, source = name_of(node), node.args[0]
    if name == "repeat_interleave":
        arguments = {**dict(zip(("repeats", "dim"), node.args[1:], strict=False)), **node.kwargs}
        repeats, dim = arguments.get("repeats"), arguments.get("dim")
        is_plain = isinstance(repeats, int) and dim in (axis, axis - 4)
        return (source, None, repeats) if is_plain else None
    if name == "expand":  # one head for all queries
        repeats = _expansion(node, axis, rank=4)
        return repeats and (source, None, repeats)
    if name not in ("reshape", "view", "flatten"):
        return None
    if name_of(source) == "contiguous":
        path.append(source)
        source = source.args[0]
    repeats, wide = _expansion(source, axis + 1, rank=5), _shape(source, rank=5)
    if not repeats or not wide:
        return None
    path.append(source)
    merged = [*wide[:axis], wide[axis] * repeats, *wide[axis + 2 :]]
    return (source.args[0], axis + 1, repeats) if _shape(node, rank=4) == merged else None


def _expansion(node: Any, axis: int, rank: int) -> Any:
    """The size to which an ``expand`` stretches this axis, if it stretches no other."""
    if name_of(node) != "expand":
        return None
    before, after = _shape(node.args[0], rank), _shape(node, rank)
    if not after or after[axis] == 1 or before != [*after[:axis], 1, *after[axis + 1 :]]:
        return None
    return after[axis]
