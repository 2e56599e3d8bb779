"""Makes a model's parameters pieces of the weight that they were merged into."""

from collections.abc import Iterator

import torch

from .._ledger import LEDGER, DeclinedError
from .constant import Constant
from .memory import LENT, bytes_of
from .model_tensor import KERNEL_ALIGNMENT, Weight
from .recipes import Recipe, Source

REWRITE = "share_weights"


def source_of(recipe: Recipe) -> Source | None:
    """The tensor of which the recipe is at most a transposition."""
    recipe = _untransposed(recipe)
    return recipe if isinstance(recipe, Source) else None


def pieces_of(recipe: Recipe) -> tuple[Source, ...]:
    """The tensors whose bytes lie in the recipe's value, one after another."""
    return _untransposed(recipe).pieces


def _untransposed(recipe: Recipe) -> Recipe:
    while recipe.function is torch.ops.aten.permute.default:
        recipe = recipe.args[0]
    return recipe


def lend(constant: Constant) -> list[Weight]:
    """Move into the constant those of its weights that can go there, and return them."""
    moved = []
    for weight, span in _spans(constant):
        try:
            if constant.copies(weight):
                _move_in(constant, weight, span)
                moved.append(weight)
        except DeclinedError as reason:
            LEDGER.declined(REWRITE, str(reason))
    if moved:
        LEDGER.applied(REWRITE)
    return moved


def refill(constant: Constant) -> bool:
    """Copy in the weights that live elsewhere, unless someone still holds a place they left."""
    away = [(weight, span) for weight, span in _spans(constant) if constant.copies(weight)]
    left = (constant.places.get(weight) for weight, _ in away)
    if any(place and (place.weights or place.has_other_holders()) for place in left):
        return False
    whole = bytes_of(constant.tensor.untyped_storage())
    for weight, span in away:
        constant.places.pop(weight, None)
        elements = weight.value.as_strided([weight.value.numel()], [1])
        whole[span].copy_(elements.view(torch.uint8))
    return True


def _spans(constant: Constant) -> Iterator[tuple[Weight, slice]]:
    start = 0
    for piece in pieces_of(constant.recipe):
        if isinstance(piece, Weight):
            yield piece, slice(start, start + piece.value.nbytes)
        start += piece.value.nbytes


def _move_in(constant: Constant, weight: Weight, span: slice) -> None:
    memory = weight.memory
    is_whole = memory.storage.nbytes() == weight.value.nbytes
    if len(memory.weights) > 1 or not is_whole or memory.has_other_holders():
        raise DeclinedError("other tensors share a weight's memory")
    if any(other is not constant and other.copies(weight) for other in weight.constants):
        raise DeclinedError("a weight is also folded or merged in another way")
    if span.start % KERNEL_ALIGNMENT:
        raise DeclinedError("a weight would be unaligned")
    # With a storage each, they are saved and copied as the separate tensors that they were.
    piece = constant.tensor.untyped_storage()[span]
    vars(piece)[LENT] = True
    if weight.was_written() or not memory.move_weights(piece, is_unchanged=memory.is_marked):
        raise DeclinedError("a weight is being written")
    weight.follow()
    constant.places[weight] = weight.memory
