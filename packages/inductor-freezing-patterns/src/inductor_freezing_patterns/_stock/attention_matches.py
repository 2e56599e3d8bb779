"""Checks the matches of Inductor's attention patterns, which compare operators but no constants.

They take any softmax dim, permutation, reshape or fill value for the one in their own source. So
the source is traced again on the match's inputs, and must compute what the matched nodes do.
"""

import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _compat
from .._graph.frozen_graph import add_call
from .._ledger import LEDGER, DeclinedError
from .expressions import Expressions, shape_of

aten = torch.ops.aten

SUBJECT = "Inductor's attention pattern"
MARKED_MASK = "mask_with_nan_rows"


@dataclasses.dataclass(frozen=True)
class _Input:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def apply_patterns(original: Callable[..., int], patterns: Any, *args: Any, **kwargs: Any) -> int:
    if not _compat.is_attention_pass(patterns):
        return original(patterns, *args, **kwargs)
    guarded = copy.copy(patterns)
    guarded.patterns = copy.copy(patterns.patterns)
    for key, entries in patterns.patterns.items():
        guarded.patterns[key] = list(map(_guarded, entries))
    return original(guarded, *args, **kwargs)


def _guarded(entry: Any) -> Any:
    source = _compat.attention_pattern_source(entry.extra_check)
    if source is None:
        return entry
    check = functools.partial(_check, source, entry.extra_check)
    return dataclasses.replace(entry, extra_check=check)


def _check(source: Callable[..., Any], stock_check: Callable[[Any], bool], match: Any) -> bool:
    try:
        arguments = {name: match.kwargs[name] for name in _inputs_of(source)}
        reference = _trace(source, tuple((k, _described(k, v)) for k, v in arguments.items()))
        _check_same_computation(match, arguments, reference)
        mask = _added_mask(arguments, reference)
    except DeclinedError as reason:
        LEDGER.declined(SUBJECT, str(reason))
        return False
    if not stock_check(match):
        return False
    if mask and not reference.find_nodes(op="call_function", target=aten.any.dim):
        match.kwargs[mask] = _with_nan_rows(match.kwargs[mask])
    LEDGER.applied(SUBJECT)
    return True


def _inputs_of(source: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(source).parameters)


def _described(name: str, argument: Any) -> _Input | float:
    value = argument.meta.get("val") if isinstance(argument, Node) else argument
    if isinstance(value, torch.Tensor) and None not in shape_of(value):
        return _Input(shape_of(value), value.dtype, value.device)
    if not isinstance(value, int | float):
        raise DeclinedError("a scale is symbolic, or a size depends on data")
    # Fused kernels take the largest score, and hide keys, before they scale.
    if "scale" in name and not 0 < value < math.inf:
        raise DeclinedError("the scale is not a positive number")
    return value


@functools.lru_cache(maxsize=32)
def _trace(source: Callable[..., Any], arguments: tuple[tuple[str, Any], ...]) -> Graph:
    """The pattern's source on these inputs. Its placeholders are the tensors among them."""
    inputs = {name: value for name, value in arguments if isinstance(value, _Input)}

    def call(*tensors: torch.Tensor) -> Any:
        return source(**{**dict(arguments), **dict(zip(inputs, tensors, strict=True))})

    with _compat.no_tracing(), _compat.new_fake_mode():
        tensors = [torch.empty(i.shape, dtype=i.dtype, device=i.device) for i in inputs.values()]
        try:
            gm: GraphModule = _compat.trace_forward(call, tensors)
        except (RuntimeError, IndexError, TypeError) as error:
            raise DeclinedError("it does not take inputs of these shapes") from error
    return gm.graph


def _check_same_computation(match: Any, arguments: dict[str, Any], reference: Graph) -> None:
    tensors = [value for value in arguments.values() if _is_tensor(value)]
    # One node may be several of the inputs, as in self-attention.
    names = [str(tensors.index(node)) for node in tensors]
    ours = dict(zip(tensors, names, strict=True))
    theirs = dict(zip(reference.find_nodes(op="placeholder"), names, strict=True))
    expressions = Expressions()
    wanted = _compat.tree_leaves(reference.output_node().args)
    # In training, the gradients follow these outputs, and autograd has derived them from these.
    for expected, found in zip(wanted, match.output_nodes(), strict=False):
        if found is None or expressions.number(found, ours) != expressions.number(expected, theirs):
            raise DeclinedError("it assumes another softmax dim, permutation, shape or constant")


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta["val"], torch.Tensor)


def _added_mask(arguments: dict[str, Any], reference: Graph) -> str | None:
    """The name of the mask, if there is one and the fused call would read it as eager does."""
    masks = [name for name in arguments if "mask" in name]
    if not masks:
        return None
    additions = reference.find_nodes(op="call_function", target=aten.add.Tensor)
    if len(masks) > 1 or len(additions) != 1 or not _is_tensor(arguments[masks[0]]):
        raise DeclinedError("it would give zeros for a row whose keys are all hidden")
    mask, query = (arguments[name].meta["val"] for name in (masks[0], "query"))
    if not mask.is_floating_point() or torch.promote_types(mask.dtype, query.dtype) != query.dtype:
        raise DeclinedError("the mask would change its meaning in the queries' dtype")
    (addition,) = additions
    if mask.dim() < 2 or shape_of(addition.meta["val"]) != shape_of(addition.args[0].meta["val"]):
        raise DeclinedError("the mask's shape is not one that the fused call takes")
    return masks[0]


def _with_nan_rows(mask: Node) -> Node:
    """The softmax of a row of minus infinity is NaN, where a fused kernel would give zeros."""
    earlier = mask.meta.get(MARKED_MASK)
    for user in mask.users:
        if user.name == earlier:
            return user
    following = mask.next
    while following.op == "placeholder":
        following = following.next
    largest = add_call(following, aten.amax.default, mask, [-1], True)
    zero_or_nan = add_call(following, aten.sub.Tensor, largest, largest)
    marked = add_call(following, aten.add.Tensor, mask, zero_or_nan)
    mask.meta[MARKED_MASK] = marked.name
    return marked
