"""Meta tensors that stand in for quantised weights.

A stand-in has the weight's shape and the dtype that it is unpacked to, so a model computes with it
as usual. It takes no memory: the packed bytes are in a tensor of their own.
"""

import math
import weakref
from collections.abc import Sequence

import torch

from .._compat import Op, aten

# A quantised kernel would read the packed weight in place of any of these copies.
_COPIES = (aten._to_copy.default, aten.clone.default, aten.index.Tensor)
_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def make_stand_in(tensor: torch.Tensor) -> None:
    _storages.add(tensor.untyped_storage())


def is_stand_in(storage: torch.UntypedStorage) -> bool:
    return bool(_storages) and storage in _storages


def follow_copy(op: Op, inputs: Sequence[torch.Tensor], result: torch.Tensor) -> None:
    if op in _COPIES and is_stand_in(inputs[0].untyped_storage()):
        make_stand_in(result)


def unpacked_bytes(inputs: Sequence[torch.Tensor]) -> int:
    """What a product needs to unpack its quantised operands, one matrix at a time."""
    packed = [tensor for tensor in inputs if is_stand_in(tensor.untyped_storage())]
    return sum(math.prod(tensor.shape[-2:]) * tensor.itemsize for tensor in packed)
