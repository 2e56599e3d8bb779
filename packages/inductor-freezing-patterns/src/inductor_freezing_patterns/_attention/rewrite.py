"""Gives each attention call the simplest arguments that mean the same."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .. import _compat
from .._compat import example_of
from .._ledger import LEDGER, DeclinedError
from .._options import Options
from .dataflow import Dataflow, name_of, written_by
from .grouped_query import ATTENTION, HEAD_AXIS, RepeatedHeads, find_repeated_heads
from .masks import Mask, MaskReader, run_node
from .regions import as_expression

POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
PASSES_LAYOUT_ON = {"transpose", "permute", "reshape", "flatten"}
# What stays positive and finite in float32, with room to spare.
SCALES = (1e-30, 1e30)
IGNORES_LAYOUT = {"contiguous", "linear", "size"}


def rewrite_attention(root: GraphModule, options: Options) -> None:
    graphs = [module for module in root.modules() if isinstance(module, GraphModule)]
    nodes = [node for gm in graphs for node in gm.graph.nodes]
    if not any(name_of(node) == ATTENTION for node in nodes):
        return
    is_pinned = any(map(_compat.pins_attention_kernels, nodes))
    # The root comes first. A graph inside one that was declined is under the same conditions.
    done: set[GraphModule] = set()
    for gm in graphs:
        if gm in done:
            continue
        flow = None
        with _declining("attention"):
            flow = Dataflow(gm)
        if flow is None:
            return
        rewriter = _Rewriter(flow, options, is_pinned)
        for node in flow.order:
            if name_of(node) == ATTENTION:
                rewriter.rewrite(node)
        rewriter.erase_leftovers()
        for module in flow.modules:
            module.recompile()
        done.update(flow.modules)


class _Rewriter:
    def __init__(self, flow: Dataflow, options: Options, kernels_are_pinned: bool) -> None:
        self._flow, self._options, self._masks = flow, options, MaskReader(flow)
        self._kernels_are_pinned = kernels_are_pinned
        self._leftovers: list[Node] = []

    def rewrite(self, node: Node) -> None:
        arguments = _arguments(node)
        tensors = [example_of(arguments[name]) for name in POSITIONAL[:3]]
        if any(t is None or t.is_nested or _compat.inner_tensors(t) for t in tensors):
            return
        result = None
        if arguments.get("attn_mask") is not None:
            with _declining("attention mask"):
                result = self._rewrite_mask(node)
        keys, values = (find_repeated_heads(arguments[name]) for name in ("key", "value"))
        if keys or values:
            with _declining("grouped_query"):
                result = self._group_queries(node, keys, values)
        if result is not None:
            _keep_layout(node, result)

    def _rewrite_mask(self, node: Node) -> torch.Tensor:
        arguments = _arguments(node)
        mask = arguments["attn_mask"]
        if arguments.get("is_causal") or _compat.inner_tensors(example_of(mask)):
            raise DeclinedError("the call is causal already, or its mask is a tensor subclass")
        queries, keys = (example_of(arguments[name]).shape[-2] for name in ("query", "key"))
        kind = self._masks.classify(mask, node, queries, keys, _scale(arguments))
        self._options.check(kind.value)
        changes = {"attn_mask": None, "is_causal": kind is Mask.CAUSAL}
        self._leftovers += self._flow.computation(mask, node)
        return self._apply(kind.value, node, changes)

    def _group_queries(
        self, node: Node, keys: RepeatedHeads | None, values: RepeatedHeads | None
    ) -> torch.Tensor:
        self._options.check("grouped_query")
        arguments = _arguments(node)
        _scale(arguments)
        if not (keys and values and keys.repeats == values.repeats):
            raise DeclinedError("keys and values are not repeated alike")
        shapes = [example_of(arguments[name]).shape for name in POSITIONAL[:3]]
        heads = {as_expression(shape[HEAD_AXIS]) if len(shape) == 4 else None for shape in shapes}
        if len(heads) != 1:
            raise DeclinedError("the repeated heads do not match the queries' one for one")
        if self._kernels_are_pinned:
            raise DeclinedError("the graph chooses its own attention kernel")
        keys.check_unchanged(self._flow, node)
        values.check_unchanged(self._flow, node)
        key, value = self._single_heads(node, keys), self._single_heads(node, values)
        return self._apply("grouped_query", node, {"key": key, "value": value, "enable_gqa": True})

    def _single_heads(self, attention: Node, heads: RepeatedHeads) -> Node:
        self._leftovers += reversed(heads.path)
        node = heads.source
        if heads.spare_axis is not None:
            node = _call_method(attention, "squeeze", node, heads.spare_axis)
            self._leftovers.append(node)
        if heads.order != (0, 1, 2, 3):
            node = _call_method(attention, "permute", node, heads.order)
            self._leftovers.append(node)
        if heads.needs_copy(self._flow, attention):
            node = _call_method(attention, "clone", node)
            self._leftovers.append(node)
        return node

    def _apply(self, rewrite: str, node: Node, changes: dict[str, Any]) -> torch.Tensor:
        """Change the call's arguments, unless that loses its fused kernel. Return its new value."""
        arguments = {**_arguments(node), **changes}
        result, is_fused = _trial(node, arguments)
        if not is_fused and _trial(node, _arguments(node))[1]:
            self._options.check(rewrite, "no fused kernel takes the simpler call")
        node.args = tuple(arguments.pop(name) for name in POSITIONAL[:3])
        node.kwargs = arguments
        LEDGER.applied(rewrite)
        return result

    def erase_leftovers(self) -> None:
        """Spare the backend from tracing the masks and repetitions that nothing reads now."""
        for node in reversed(self._leftovers):
            is_unused = not node.users and not _compat.is_erased(node)
            if is_unused and name_of(node) and not written_by(node):
                node.graph.erase_node(node)


@contextlib.contextmanager
def _declining(subject: str) -> Iterator[None]:
    try:
        yield
    except DeclinedError as reason:
        LEDGER.declined(subject, str(reason))
    except Exception as error:  # The analysis runs the user's operators, and is only ever optional.
        LEDGER.declined(subject, f"the analysis failed: {error!r}")


def _arguments(node: Node) -> dict[str, Any]:
    return {**dict(zip(POSITIONAL, node.args, strict=False)), **node.kwargs}


def _scale(arguments: dict[str, Any]) -> float:
    """A bound on the scale. Fused kernels hide keys and take the largest score before scaling."""
    scale = arguments.get("scale")
    if scale is None:
        return 1.0
    if isinstance(scale, Node):
        scale = _compat.fixed_value(example_of(scale))
    if not isinstance(scale, int | float) or not SCALES[0] <= scale <= SCALES[1]:
        raise DeclinedError("the scale is not a fixed positive number")
    return scale


class _KernelSpy(_compat.DispatchMode):
    saw_fused_kernel = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.__name__.startswith("_scaled_dot_product") and "math" not in op.__name__:
            self.saw_fused_kernel = True
        return op(*args, **(kwargs or {}))


def _trial(node: Any, arguments: dict[str, Any]) -> tuple[torch.Tensor, bool]:
    """Run the call on fake tensors: its result, and whether PyTorch picked a fused kernel."""
    example, has_gradients = example_of(node), torch.is_grad_enabled()

    def as_autocast_would(source: Node) -> Any:
        value = example_of(source)
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(example.dtype) if is_float else value

    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_gradients or example.requires_grad),
        _compat.no_autocast(),
        example.fake_mode,
        _compat.python_dispatcher(),
        _KernelSpy() as spy,
    ):
        values: Any = map_arg(arguments, as_autocast_would)
        return node.target(**values), spy.saw_fused_kernel


def _call_method(before: Node, name: str, source: Node, *args: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_method(name, (source, *args))
    with example_of(source).fake_mode, _compat.python_dispatcher():
        node.meta["example_value"] = run_node(node, example_of)
    return node


def _keep_layout(node: Node, result: torch.Tensor) -> None:
    """Another kernel may lay its result out differently, which a later ``view`` would notice."""
    original = example_of(node)
    if str(result.stride()) == str(original.stride()) or not _layout_matters(node):
        return
    order = original.dim_order()
    users, following = list(node.users), node.next
    node.meta["example_value"] = result
    restored = _call_method(following, "permute", node, order)
    restored = _call_method(following, "contiguous", restored)
    inverse = tuple(order.index(axis) for axis in range(len(order)))
    restored = _call_method(following, "permute", restored, inverse)
    # Later nodes know this tensor by the original's storage.
    restored.meta["example_value"] = original
    for user in users:
        user.replace_input_with(node, restored)


def _layout_matters(node: Node) -> bool:
    return any(
        _layout_matters(user)
        if name_of(user) in PASSES_LAYOUT_ON
        else name_of(user) not in IGNORES_LAYOUT
        for user in node.users
    )
