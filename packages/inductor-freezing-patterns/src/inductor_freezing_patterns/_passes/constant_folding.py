"""Replaces whatever depends on weights alone by its value, keeping the recipe."""

import operator
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from .. import _compat
from .._graph.affine import is_float_cast
from .._graph.aliasing import may_alias_input, readers
from .._graph.frozen_graph import FrozenGraph, value_of
from .._weights.model_tensor import KERNEL_ALIGNMENT
from .._weights.recipes import Recipe, Source, derive

# Other libraries' operators may keep state or talk to other processes.
PURE_LIBRARIES = {"aten", "prims", "mkldnn", "mkl", "onednn", "quantized", "quantized_decomposed"}
SMALL_BYTES = 4 << 20
MAX_GROWTH = 4


def fold_constants(frozen: FrozenGraph) -> int:
    """Return how many nodes became constants."""
    frozen.forget_erased()
    is_reserved = _compat.kept_for_quantized_kernels(frozen.gm)
    recipes: dict[Node, Any] = frozen.recipes
    folded = []
    for node in frozen.graph.nodes:
        if node in recipes or not all(source in recipes for source in node.all_input_nodes):
            continue
        if _is_pure(node) and not is_reserved(node) and _has_affordable_value(node):
            args, kwargs = map_arg((node.args, node.kwargs), recipes.__getitem__)
            recipes[node] = derive(node.target, *args, **kwargs)
            folded.append(node)

    # Inductor generates what needs no weight, such as arange, more cheaply than it loads it.
    left = {kept for node in folded for kept in _fused_rounding(frozen, node)}
    needed = [
        node
        for node in folded
        if recipes[node].sources
        and node not in left
        and any(user not in recipes or user in left for user in node.users)
    ]
    stored = frozen.constants([_aligned(frozen, node) for node in needed])
    for node, constant in zip(needed, stored, strict=True):
        node.replace_all_uses_with(constant)
    for node in reversed(folded):
        frozen.erase_unused(node)
    return len(needed)


def _fused_rounding(frozen: FrozenGraph, node: Node) -> list[Node]:
    """A cast of a small table to 16 bits, with its views, if only arithmetic on inputs reads it.

    Inductor's kernels skip such a rounding, so storing its result would lose accuracy.
    """
    if not is_float_cast(node) or _stored_bytes(value_of(node.args[0])) > SMALL_BYTES:
        return []
    if not value_of(node).element_size() == 2 < value_of(node.args[0]).element_size():
        return []
    views = [reader for reader in readers(node) if may_alias_input(reader)]
    for reader in set(readers(node)) - set(views):
        if reader in frozen.recipes or torch.Tag.pointwise not in getattr(
            reader.target, "tags", ()
        ):
            return []
    return [node, *views]


def _is_pure(node: Node) -> bool:
    if node.op != "call_function":
        return False
    if node.target is operator.getitem:
        return True
    return (
        _compat.library_of(node.target) in PURE_LIBRARIES
        and not node.is_impure()
        and not _compat.is_random(node.target)
        and "empty" not in str(node.target)
        and "_efficientzerotensor" not in str(node.target)
        and not _takes_default_dtype(node)
    )


def _takes_default_dtype(node: Node) -> bool:
    """As a quotient of integers does. Other graphs, and refreshes, may have another default."""

    def names_a_float(value: Any) -> bool:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        return isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)

    if _compat.library_of(node.target) != "aten" or not names_a_float(value_of(node)):
        return False
    operands = _compat.tree_leaves(map_arg((node.args, node.kwargs), value_of))
    return not any(map(names_a_float, operands))


def _has_affordable_value(node: Node) -> bool:
    """Whether the node makes tensors of fixed shape that are not much larger than its inputs."""
    value = value_of(node)
    if value is None:  # PyTorch's packing patterns leave their nodes without a fake value.
        return bool(node.users) and _compat.returns_tensors(node.target)
    parts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(part, torch.Tensor) for part in parts) or has_free_symbols(parts):
        return False
    if isinstance(value, list | tuple) and any(u.target != operator.getitem for u in node.users):
        return False
    read = sum(_stored_bytes(value_of(source)) for source in node.all_input_nodes)
    return _stored_bytes(value) <= max(SMALL_BYTES, MAX_GROWTH * read)


def _stored_bytes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_stored_bytes, value))
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return int(value.untyped_storage().nbytes())
    return 0


def align_weights(frozen: FrozenGraph) -> None:
    """Copy the GPU weights that start anywhere, as the pieces of a flat vector do."""
    for node in frozen.graph.find_nodes(op="get_attr"):
        source = frozen.recipes.get(node)
        if isinstance(source, Source) and (recipe := _aligned(frozen, node)) is not source:
            frozen.replace(node, frozen.constants([recipe])[0])


def _aligned(frozen: FrozenGraph, node: Node) -> Recipe:
    """Generated GPU kernels take every constant to be aligned, which a slice need not be."""
    value, recipe = value_of(node), frozen.recipes[node]
    on_gpu = isinstance(value, torch.Tensor) and value.is_cuda
    if on_gpu and value.storage_offset() * value.element_size() % KERNEL_ALIGNMENT:
        return derive(torch.clone, recipe)
    return recipe
