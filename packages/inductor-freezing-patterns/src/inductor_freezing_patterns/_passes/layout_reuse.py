"""A weight is packed for one input size. This has later graphs use the form that exists."""

from typing import Any

import torch
from torch.fx import Node

from .._graph.frozen_graph import FrozenGraph
from .._graph.layers import Layer
from .._weights.constant import Constant
from .._weights.model_tensor import Weight
from .._weights.recipes import Recipe, derive
from .._weights.store import STORE

permute = torch.ops.aten.permute.default

ONEDNN_LINEAR = "_reorder_linear_weight"
MKL_LINEAR = "_mkl_reorder_linear_weight"
CONVOLUTIONS = ("_reorder_convolution_weight", "_reorder_convolution_transpose_weight")


def is_packed_for_onednn(frozen: FrozenGraph, layer: Layer) -> bool:
    transposed = derive(permute, frozen.recipes[layer.weight], (1, 0))
    return frozen.is_shared and bool(_packed(transposed, ONEDNN_LINEAR))


def reuse_packed_weights(frozen: FrozenGraph) -> None:
    """oneDNN takes a packed weight at any size, and MKL falls back on the plain one."""
    if not frozen.is_shared:
        return
    for node in list(frozen.graph.nodes):
        name = _name(node.target)
        if name in (ONEDNN_LINEAR, MKL_LINEAR):
            _reuse_linear(frozen, node, name)
        elif name in CONVOLUTIONS:
            _reuse_convolution(frozen, node, name)
        elif name == "_convolution_pointwise":
            _pack_for_any_size(frozen, node)


def _reuse_linear(frozen: FrozenGraph, node: Any, name: str) -> None:
    transposition = node.args[0]
    if transposition.target is not permute or transposition.args[0] not in frozen.recipes:
        return
    weight = derive(permute, frozen.recipes[transposition.args[0]], transposition.args[1])
    for packed in _packed(weight, name)[:1]:
        rows = packed.recipe.args[1]
        node.target, node.args = packed.recipe.function, (transposition, rows)
        for linear in list(node.users) if name == MKL_LINEAR else ():
            linear.update_arg(len(linear.args) - 1, rows)
    if name == ONEDNN_LINEAR and frozen.options.onednn_linear is None:
        STORE.discard(_packed(weight, MKL_LINEAR), "its weights are now packed for every size")


def _reuse_convolution(frozen: FrozenGraph, node: Any, name: str) -> None:
    weight = frozen.recipes.get(node.args[0])
    if weight is None:
        return
    plain = STORE.find(weight)
    if packed := _packed_alike(weight, name, node.args[1:-1]):
        node.args = (node.args[0], *packed.args[1:])
    elif plain and plain.watches and not plain.is_view and name == CONVOLUTIONS[0]:
        frozen.replace(node, node.args[0])


def _pack_for_any_size(frozen: FrozenGraph, node: Any) -> None:
    """PyTorch leaves the weight of a convolution with dynamic sizes as it is."""
    weight = frozen.recipes.get(node.args[1])
    packed = weight and _packed_alike(weight, CONVOLUTIONS[0], node.args[3:7])
    if packed:
        with frozen.graph.inserting_before(node):
            args: tuple[Node, ...] = (node.args[1], *packed.args[1:])
            node.update_arg(1, frozen.graph.call_function(packed.function, args))


def _packed_alike(weight: Recipe, name: str, geometry: tuple[Any, ...]) -> Recipe | None:
    recipes = (constant.recipe for constant in _packed(weight, name))
    return next((recipe for recipe in recipes if recipe.args[1:-1] == geometry), None)


def _packed(weight: Recipe, name: str) -> list[Constant]:
    """The live constants that this operator has made from the weight."""
    source = next((source for source in weight.sources if isinstance(source, Weight)), None)
    with STORE.lock:
        constants = [c for c in source.constants if not c.failure] if source else []
    return [c for c in constants if _name(c.recipe.function) == name and c.recipe.args[0] is weight]


def _name(target: Any) -> str:
    return getattr(target, "__name__", "").partition(".")[0]
