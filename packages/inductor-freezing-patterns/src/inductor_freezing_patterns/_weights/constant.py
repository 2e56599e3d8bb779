"""A tensor that compiled graphs read, and the memory that it has outgrown."""

import threading
import weakref
from typing import Any

import torch

from .. import _compat
from .._ledger import DeclinedError
from .memory import Memory
from .model_tensor import Weight
from .recipes import Recipe, real_tensors


class Graveyard:
    """Keeps what was replaced until the calls that may still read it have returned.

    A call holds the ``epoch`` in which it began, and each epoch holds all the later ones.
    """

    def __init__(self) -> None:
        self.epoch: list[Any] = []
        self._lock = threading.RLock()

    def bury(self, replaced: object) -> None:
        following: list[Any] = []
        with self._lock:
            self.epoch += [replaced, following]
            self.epoch = following


GRAVEYARD = Graveyard()


class Constant:
    """The value of a recipe. Its tensor is emptied when it goes, since Inductor never lets go."""

    def __init__(self, recipe: Recipe, value: torch.Tensor) -> None:
        self.recipe, self.tensor = recipe, value.detach()
        self.weights = [source for source in recipe.sources if isinstance(source, Weight)]
        self.is_view = self._shares_memory(value)
        """Whether it is the model's own memory, so that writes reach it by themselves."""
        self.is_lent = False
        """Whether it is a merged weight whose memory the model's parameters should use."""
        self.places: dict[Weight, Memory] = {}
        """The parts of it that weights have moved into."""
        self.is_fixed = False
        """Whether compiled code depends on its value, which therefore must not change."""
        self.failure: str | None = None
        self.watches: weakref.WeakSet[Any] = weakref.WeakSet()
        for weight in self.weights:
            weight.constants.add(self)
        weakref.finalize(self, _compat.untraced(_empty), self.tensor).atexit = False

    def _shares_memory(self, value: torch.Tensor) -> bool:
        if value.layout != torch.strided:
            return False
        key = _compat.storage_key(value)
        return any(key == _compat.storage_key(weight.value) for weight in self.weights)

    def copies(self, weight: Weight) -> bool:
        """Whether a write to the weight leaves this behind."""
        return not self.is_view and self.places.get(weight) is not weight.memory

    def update(self, value: torch.Tensor) -> None:
        """Copies keep their address, which CUDA graphs have recorded. Views go with the weight."""
        if self.is_fixed:
            if not torch.equal(self.tensor, value):
                raise DeclinedError("a pattern or kernel from elsewhere has used the old values")
        elif self.tensor.is_mkldnn:
            self._point_at(value)  # MKL's packed form does not survive being copied.
        elif (self.tensor.shape, self.tensor.stride()) != (value.shape, value.stride()):
            raise DeclinedError("a constant has changed its layout")
        elif not self._can_be_overwritten(value):
            self.is_view, self.places = self._shares_memory(value), {}
            has_moved = self.tensor.data_ptr() != value.data_ptr()
            self._point_at(value)
            for watch in list(self.watches) if has_moved else ():
                watch.constant_has_moved(self)
        else:
            self.tensor.untyped_storage().copy_(value.untyped_storage())

    def _can_be_overwritten(self, value: torch.Tensor) -> bool:
        is_the_models = self.is_view or self.places or self._shares_memory(value)
        return not is_the_models and _extent(self.tensor) == _extent(value)

    def _point_at(self, value: torch.Tensor) -> None:
        replaced = self.tensor.detach()
        self.tensor.data = value
        GRAVEYARD.bury(replaced)

    def own_memory(self) -> dict[int, int]:
        """The bytes that it adds to the model's, by address."""
        if self.is_view:
            return {}
        if self.tensor.is_mkldnn:
            return {id(self): _compat.packed_bytes(self.tensor)}
        if self.tensor.layout != torch.strided:
            return {}
        storage = self.tensor.untyped_storage()
        lent = sum(weight.value.nbytes for weight in self.places if not self.copies(weight))
        return {storage.data_ptr(): storage.nbytes() - lent}


def _extent(tensor: torch.Tensor) -> tuple[Any, int]:
    return tensor.storage_offset(), tensor.untyped_storage().nbytes()


def _empty(tensor: torch.Tensor) -> None:
    with real_tensors():
        nothing = torch.empty(0, device=tensor.device)
        if tensor.is_mkldnn:
            tensor.data = nothing.to_mkldnn()
        elif tensor.layout == torch.strided and not tensor.is_quantized:
            tensor.data = nothing
