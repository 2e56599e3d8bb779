"""Inductor takes some ops apart while tracing, into steps that accept what eager refuses."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph

from ... import _compat
from ..._compat import tree_map, tree_map_only
from ..._frontend.description import Description
from ..._frontend.lowering import Lowering
from ..._frontend.rules import RULES
from ..._frontend.rules.operands import RefusedError
from ..._ir.errors import DeclinedError
from ..safeguards import MustRunEagerlyError
from ..thread_patch import in_this_thread


@contextlib.contextmanager
def checked_decompositions() -> Iterator[None]:
    """Raises ``MustRunEagerlyError`` from the tracer."""
    depth = 0

    def decompose(original: Callable[..., Any], mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            result = original(mode, op, args, kwargs)
        finally:
            depth -= 1
        first = result[0] if isinstance(result, list | tuple) and result else result
        # An inner step is Inductor's own, and so are the patterns that it traces.
        is_users = depth == 0 and _compat.belongs_to_compiled_graph(first)
        if is_users and str(op) in RULES:
            _check(op, *tree_map(_as_in_example, (args, kwargs, result)))
        return result

    with in_this_thread(*_compat.DECOMPOSE.place(), decompose):
        yield


def _as_in_example(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        described = Description.of(value)
        shape, strides = (tuple(map(_compat.size_hint, side)) for side in described[:2])
        return _Tensor(described._replace(shape=shape, strides=strides))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return _compat.size_hint(value)
    return value


class _Tensor:
    """A description that pytree takes for a leaf."""

    def __init__(self, description: Description) -> None:
        self.description = description

    def ones(self) -> torch.Tensor:
        shape, _, dtype, device, _ = self.description
        return torch.ones(shape, dtype=dtype, device=device)


def _check(op: Any, args: Any, kwargs: Any, result: Any) -> None:
    """The rules are stricter than eager, so what they suspect is tried on real tensors."""
    if not _is_suspect(op, args, kwargs, result):
        return
    with _compat.without_tensor_modes():
        args, kwargs = tree_map_only(_Tensor, _Tensor.ones, (args, kwargs))
        try:
            op(*args, **kwargs)
        except RuntimeError as error:
            raise MustRunEagerlyError(f"eager refuses {op}") from error


def _is_suspect(op: Any, args: Any, kwargs: Any, result: Any) -> bool:
    graph = Graph()

    def with_value(node: torch.fx.Node, value: Any) -> torch.fx.Node:
        node.meta["val"] = tree_map_only(_Tensor, lambda tensor: tensor.description, value)
        return node

    operands = tree_map_only(
        _Tensor, lambda tensor: with_value(graph.placeholder("x"), tensor), (tuple(args), kwargs)
    )
    node = with_value(graph.call_function(op, *operands), result)
    if isinstance(result, list | tuple):
        graph.output(graph.call_function(operator.getitem, (node, 0)))
    try:
        Lowering(graph, ()).support(node)
    except DeclinedError as reason:
        return isinstance(reason, RefusedError)
    return False
