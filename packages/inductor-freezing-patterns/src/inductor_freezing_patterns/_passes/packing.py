"""Runs PyTorch's own freezing patterns, which pack CPU weights, without its faulty folds."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from .. import _compat
from .._graph.frozen_graph import FrozenGraph, value_of
from .._graph.layers import Layer, as_layer, layers
from .._ledger import LEDGER
from .layout_reuse import is_packed_for_onednn

aten = torch.ops.aten

# Below this many multiply-adds, oneDNN's higher cost per call outweighs its faster kernel.
MIN_ONEDNN_WORK = 1 << 20
# A weight packed for one row is slow for more, and other graphs will share it.
MIN_PACKED_ROWS = 8


def apply_stock_patterns(frozen: FrozenGraph, stock_pass: Any) -> None:
    """Apply one of PyTorch's passes, with whatever other libraries have registered in it."""
    selected = _compat.new_pattern_pass()
    for key, entries in stock_pass.patterns.items():
        for entry in entries:
            origin = _compat.pattern_origin(entry)
            if origin == "fold" or (origin == "packing" and not _compat.packing_is_on()):
                continue
            wrap = _check_packing if origin == "packing" else _check_foreign
            check = functools.partial(wrap, frozen, entry.extra_check)
            selected.patterns[key].append(dataclasses.replace(entry, extra_check=check))
    selected.apply(frozen.graph)


def _check_packing(frozen: FrozenGraph, check: Callable[[Any], bool], match: Any) -> bool:
    # The pattern that makes an addition a packed linear's bias ignores alpha, and fails on floats.
    node = match.output_node()
    if node.target is aten.add.Tensor and (node.kwargs or not isinstance(node.args[1], Node)):
        return False
    if node.target in (aten.mm.default, aten.addmm.default) and frozen.shares_weights:
        return False
    if any(source in frozen.written for source in node.all_input_nodes):
        return False
    if _is_bfloat16_residual_branch(node):
        LEDGER.declined("oneDNN's fused addition", "it would round a bfloat16 residual each time")
        return False
    return check(match)


def _is_bfloat16_residual_branch(node: Node) -> bool:
    """The reshape after such a linear stays, which leaves the sum to a float32 Inductor kernel."""
    if node.target is not aten.reshape.default or value_of(node).dtype != torch.bfloat16:
        return False
    return any(user.target in (aten.add.Tensor, aten.sub.Tensor) for user in node.users)


def _check_foreign(frozen: FrozenGraph, check: Callable[[Any], bool], match: Any) -> bool:
    accepted = check(match)
    if accepted:
        frozen.reproducible = False
    return accepted


def protect_added_constants(frozen: FrozenGraph) -> None:
    """Inductor fuses ``conv + other`` by adding into ``other``, even if that is a user's weight."""
    for node in list(frozen.graph.find_nodes(op="call_function", target=aten.add.Tensor)):
        if len(node.all_input_nodes) != 2 or node.kwargs.get("alpha", 1) != 1:
            continue
        conv, other = sorted(node.all_input_nodes, key=lambda term: term.op == "get_attr")
        is_conv = _compat.library_of(conv.target) == "mkldnn" and "convolution" in str(conv.target)
        if is_conv and other.op == "get_attr":
            frozen.replace(node, frozen.call(node, aten.sub.Tensor, conv, other, alpha=-1))


def pack_linears_for_onednn(frozen: FrozenGraph) -> None:
    """Give float32 linears to oneDNN rather than MKL, whose kernels are slow on AMD processors."""
    if frozen.shares_weights:
        return
    for layer in _float32_linears(frozen):
        rows = value_of(layer.input).shape[0]
        if not isinstance(rows, int) or rows == 0:  # PyTorch itself gives other sizes to oneDNN.
            continue
        with frozen.attempt("onednn_linear", layer.node):
            is_packed = is_packed_for_onednn(frozen, layer)
            loss = None if is_packed else _loss(rows * layer.input_width * layer.width)
            frozen.options.check("onednn_linear", loss)
            _call_onednn(frozen, layer, packed_for=max(rows, MIN_PACKED_ROWS))


def give_onednn_plain_weights(frozen: FrozenGraph) -> None:
    """Where a packed copy is not wanted, oneDNN reads the weight as it is, nearly as fast."""
    if not frozen.shares_weights:
        return
    for layer in _float32_linears(frozen):
        if value_of(layer.weight).stride() == (1, layer.input_width):
            with frozen.attempt("onednn_linear", layer.node):
                # Whatever the rows, so that every graph reads the weight the same way round.
                frozen.options.check("onednn_linear", _loss(MIN_ONEDNN_WORK))
                _call_onednn(frozen, layer, packed_for=None)


def _call_onednn(frozen: FrozenGraph, layer: Layer, packed_for: int | None) -> None:
    """These are the nodes that PyTorch makes for 16-bit linears, so its fusions follow."""
    mkldnn, call = torch.ops.mkldnn, frozen.graph.call_function
    with frozen.graph.inserting_before(layer.node):
        weight = call(aten.permute.default, (layer.weight, (1, 0)))
        if packed_for:
            weight = call(mkldnn._reorder_linear_weight, (weight, packed_for))
        args: Any = (layer.input, weight, layer.bias, "none", [], "")
        linear = call(mkldnn._linear_pointwise.default, args)
    linear.meta.update(layer.node.meta)
    frozen.replace(layer.node, linear)


def _float32_linears(frozen: FrozenGraph) -> Iterator[Layer]:
    """Those on the CPU that oneDNN can run."""
    if not _compat.packing_is_on() or _compat.is_ahead_of_time():
        return
    for node in layers(frozen):
        layer = as_layer(frozen, node)
        if not layer or layer.is_conv or layer.device.type != "cpu":
            continue
        has_plain_bias = layer.bias is None or value_of(layer.bias).shape == (layer.width,)
        is_unscaled = layer.alpha == 1 and layer.beta in (0, 1)
        is_stored = layer.weight.op == "get_attr"
        if layer.dtype == torch.float32 and has_plain_bias and is_unscaled and is_stored:
            yield layer


def _loss(work: int) -> str | None:
    if not _compat.is_amd_with_avx512():
        return "measured to pay only on AMD processors with AVX-512"
    return "MKL is faster for so small a product" if work < MIN_ONEDNN_WORK else None
