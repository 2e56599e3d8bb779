"""Runs PyTorch's own freezing patterns, which pack CPU weights, without its faulty folds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .. import _compat
from .._graph.frozen_graph import FrozenGraph, value_of
from .._graph.layers import Layer, as_layer, layers
from .._options import LEDGER

aten = torch.ops.aten

# Below this many multiply-adds, oneDNN's higher cost per call outweighs its faster kernel.
MIN_ONEDNN_WORK = 1 << 20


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
    if not _compat.packing_is_on() or _compat.is_ahead_of_time():
        return
    for node in layers(frozen):
        layer = as_layer(frozen, node)
        if layer is None or not _would_go_to_mkl(layer):
            continue
        rows = value_of(layer.input).shape[0]
        with frozen.attempt("onednn_linear", node):
            frozen.options.check("onednn_linear", _loss(rows * layer.input_width * layer.width))
            # These are the nodes that PyTorch makes for 16-bit linears, so its fusions follow.
            mkldnn, call = torch.ops.mkldnn, frozen.graph.call_function
            with frozen.graph.inserting_before(node):
                weight = call(aten.permute.default, (layer.weight, (1, 0)))
                packed = call(mkldnn._reorder_linear_weight, (weight, rows))
                args: Any = (layer.input, packed, layer.bias, "none", [], "")
                linear = call(mkldnn._linear_pointwise.default, args)
            linear.meta.update(node.meta)
            frozen.replace(node, linear)


def _would_go_to_mkl(layer: Layer) -> bool:
    if layer.is_conv or layer.device.type != "cpu" or layer.dtype != torch.float32:
        return False
    has_plain_bias = layer.bias is None or value_of(layer.bias).shape == (layer.width,)
    rows = value_of(layer.input).shape[0]
    is_unscaled = layer.alpha == 1 and layer.beta in (0, 1)
    is_stored = layer.weight.op == "get_attr"
    return has_plain_bias and is_unscaled and is_stored and isinstance(rows, int) and rows > 0


def _loss(work: int) -> str | None:
    if not _compat.is_amd_with_avx512():
        return "measured to pay only on AMD processors with AVX-512"
    return "MKL is faster for so small a product" if work < MIN_ONEDNN_WORK else None
