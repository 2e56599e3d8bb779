"""PyTorch's FLOP formulas, with those that it lacks or gets wrong."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils import flop_counter

from .._compat import aten

Shape = Sequence[int]


def _grouped_mm(left: Shape, right: Shape, *_: Any, **__: Any) -> int:
    """Whichever dimension the offsets split, each element meets one group's matrix."""
    if len(left) == 3 and len(right) == 2:
        return 2 * left[1] * math.prod(right)
    return 2 * math.prod(left) * right[-1]


def _with_query_heads(query: Shape, *others: Shape) -> list[Shape]:
    return [query, *((*query[:2], *shape[2:]) for shape in others)]


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return flop_counter.sdpa_flop_count(*_with_query_heads(query, key, value))


def _attention_backward(
    grad: Shape, query: Shape, key: Shape, value: Shape, *_: Any, **__: Any
) -> int:
    return flop_counter.sdpa_backward_flop_count(grad, *_with_query_heads(query, key, value))


def _convolution_backward(
    grad: Shape, image: Shape, weight: Shape, *settings: Any, **__: Any
) -> int:
    """The input's gradient and the weight's each cost as much as the forward pass."""
    *_, transposed, _, _, wanted = settings
    positions = image if transposed else grad
    return 2 * positions[0] * math.prod(positions[2:]) * math.prod(weight) * sum(wanted[:2])


def _product(left: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    """The result gives the columns, however the right operand is packed."""
    return 2 * math.prod(left) * out_shape[-1]


def _added_product(_: Shape, left: Shape, right: Shape, *__: Any, **___: Any) -> int:
    return 2 * math.prod(left) * right[-1]


_PRODUCTS = """
    _int_mm _scaled_mm_v2 _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int8pack_mm
"""
_ADDED_PRODUCTS = "_addmm_activation addbmm addbmm_ addmm_ baddbmm_"


def formulas() -> dict[Any, Callable[..., int]]:
    """For each op, a function of its arguments and ``out_val``."""
    added: dict[Any, Callable[..., int]] = {
        aten._grouped_mm: _grouped_mm,
        aten._scaled_grouped_mm: _grouped_mm,
        aten.mv: lambda matrix, *_, **__: 2 * math.prod(matrix),
        aten.addmv: lambda _, matrix, *__, **___: 2 * math.prod(matrix),
        aten.dot: lambda vector, *_, **__: 2 * math.prod(vector),
        aten.vdot: lambda vector, *_, **__: 2 * math.prod(vector),
        aten.addmv_: lambda _, matrix, *__, **___: 2 * math.prod(matrix),
        aten.convolution_backward: _convolution_backward,
    }
    for names, formula in ((_PRODUCTS, _product), (_ADDED_PRODUCTS, _added_product)):
        added |= dict.fromkeys([getattr(aten, name) for name in names.split()], formula)
    for kernel in (
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
        "flash_attention_for_cpu",
    ):
        added[getattr(aten, f"_scaled_dot_product_{kernel}")] = _attention
        added[getattr(aten, f"_scaled_dot_product_{kernel}_backward")] = _attention_backward
    return flop_counter.FlopCounterMode(display=False, custom_mapping=added).flop_registry
