"""Writes that AOTAutograd gets wrong.

It turns a write into a copy, which takes what eager refuses. Through ``expand`` it adds up changes.
"""

import contextlib
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from ... import _compat
from ..._frontend.description import Description

_OPERATORS = {
    operator.setitem: "copy",
    operator.iadd: "add",
    operator.isub: "sub",
    operator.imul: "mul",
    operator.itruediv: "div",
    operator.ifloordiv: "floor_divide",
    operator.imod: "remainder",
    operator.ipow: "pow",
    operator.iand: "bitwise_and",
    operator.ior: "bitwise_or",
    operator.ixor: "bitwise_xor",
}


def doubtful_write(module: torch.nn.Module) -> str | None:
    """Why Dynamo's graph must run eagerly, if it or a subgraph has such a write."""
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if (name := _written_by(node)) and (reason := _doubt(node, name)):
            return reason
    return None


def _written_by(node: Node) -> str | None:
    """The name of the op whose result the node writes to its first operand."""
    if node.target in _OPERATORS:
        return _OPERATORS[node.target]
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    if not isinstance(name, str) or not name.endswith("_") or name.startswith("_"):
        return None
    tags = _tags(name)
    return None if tags is None or torch.Tag.inplace_view in tags else name[:-1]


def _tags(name: str) -> set[Any] | None:
    """Of all the overloads of an ATen op."""
    op = getattr(torch.ops.aten, name, None)
    return op and {tag for overload in op.overloads() for tag in getattr(op, overload).tags}


def _doubt(node: Node, name: str) -> str | None:
    args: Any = map_arg(node.args, _example)
    if not (args and _is_strided(args[0])):
        return None
    if any(map(_repeats_elements, _views_leading_to(node.args[0]))):
        return "a write to an expanded tensor"
    is_pointwise = torch.Tag.pointwise in (_tags(name) or ())
    if is_pointwise and _narrows(name, args, map_arg(node.kwargs, _example)):
        return f"a write of a wider kind of number to {args[0].dtype}, which eager may refuse"
    if is_pointwise or name == "copy":
        target = _assigned_view(*args) if node.target is operator.setitem else args[0]
        operands = filter(_is_strided, args[1:])
        if target is not None and any(_overlaps_in_part(target, other) for other in operands):
            return "a write to memory that overlaps an operand, which eager may refuse"
    return None


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _views_leading_to(node: Any) -> Iterator[torch.Tensor]:
    """Its own tensor, and each that it was taken from."""
    target = _example(node)
    while isinstance(node, Node) and _is_strided(view := _example(node)):
        if not _share_storage(view, target):
            return
        yield view
        node = node.args[0] if node.args else None


def _is_strided(value: Any) -> bool:
    return _compat.is_fake(value) and not Description.of(value).problem


def _assigned_view(tensor: Any, index: Any, value: Any) -> torch.Tensor | None:
    """Only where a tensor is assigned to a slice of its own memory."""
    if not (_is_strided(value) and _share_storage(tensor, value)):
        return None
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, int | slice | types.EllipsisType) for part in parts):
        return None
    # A later op may have changed the example's shape in place.
    with tensor.fake_mode, contextlib.suppress(IndexError):
        return tensor[index]
    return None


def _narrows(name: str, args: Any, kwargs: Any) -> bool:
    target = args[0]
    if target.is_floating_point() or target.is_complex() or not hasattr(torch.Tensor, name):
        return False
    with _compat.without_tensor_modes():
        (first, *others), keywords = map_aggregate((args, kwargs), _for_promotion)
        try:
            result = getattr(first, name)(*others, **keywords)
        except (RuntimeError, TypeError):
            return True
    return not torch.can_cast(result.dtype, target.dtype)


def _for_promotion(value: Any) -> Any:
    """A stand-in that keeps just what type promotion looks at."""
    if isinstance(value, torch.Tensor):
        return torch.ones((1,) * min(value.dim(), 1), dtype=value.dtype, device="cpu")
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), value)


def _repeats_elements(tensor: torch.Tensor) -> bool:
    return any(
        _compat.statically_true(stride == 0) and _compat.statically_true(size > 1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _overlaps_in_part(first: torch.Tensor, second: torch.Tensor) -> bool:
    """In the example. Eager looks only at tensors without gaps."""
    if not _share_storage(first, second):
        return False
    ours, theirs = _dense_span(first), _dense_span(second)
    if not ours or not theirs:
        return False
    if ours == theirs:
        return _strides(first) != _strides(second)
    return ours.start < theirs.stop and theirs.start < ours.stop


def _share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _compat.storage_identity(first) == _compat.storage_identity(second)


def _dense_span(tensor: torch.Tensor) -> range | None:
    """In bytes."""
    description = Description.of(tensor)
    if not description.is_dense:
        return None
    start = _compat.size_hint(tensor.storage_offset())
    return range(start * tensor.itemsize, (start + description.elements) * tensor.itemsize)


def _strides(tensor: torch.Tensor) -> list[int]:
    sizes, strides = (map(_compat.size_hint, side) for side in (tensor.shape, tensor.stride()))
    return [stride for size, stride in zip(sizes, strides, strict=True) if size > 1]
