"""The operators that stand for random ops in a rewritten graph.

``reserve`` and ``aten_draw`` move a generator. Each takes, as ``after``, a tensor that the one
before it made, so no pass can reorder them. ``draw`` is a pure function of a reservation.
``wait`` and ``done`` tie any other random op into that chain.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import has_side_effect

from .. import _compat
from .._draws.recipe import Recipe
from .._draws.reference import values_at
from . import generators
from .aten import draw_with_aten, mask_dtype

NAMESPACE = "inductor_random_fusion"
_library = torch.library.Library(NAMESPACE, "DEF")
_SEEDED = torch.Tag.nondeterministic_seeded
_ANY_LAYOUT = torch.Tag.flexible_layout


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: Any) -> Any:
    name = _library.define(schema, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


# Here and in ``done`` the device is a string: cpp_wrapper fails to pass these ops a Device.
reserve = _define(
    "reserve(Tensor? after, SymInt count, str device) -> Tensor",
    lambda after, count, device: generators.reserve(count, torch.device(device)),
    lambda after, count, device: torch.empty(1 + count, dtype=torch.int64, device=device),
    _SEEDED,
    _ANY_LAYOUT,
)


def _draw(
    reservation: torch.Tensor, slot: int, size: list[int], index_stride: list[int], *fields: Any
) -> torch.Tensor:
    recipe = Recipe.from_arguments(*fields)
    result = reservation.new_empty(size, dtype=recipe.dtype)
    if result.numel() == 0:
        return result
    seed, position = reservation[0], reservation[1 + slot]
    if result.is_cuda and recipe.formula in ("cuda_uniform", "cuda_normal"):
        # Torch ops cannot repeat the GPU's roundings, but ATen can replay the draw.
        generator = torch.Generator(result.device).manual_seed(int(seed))
        generator.set_offset(int(position) * generators.WORDS_PER_BLOCK)
        fill = result.uniform_ if recipe.formula == "cuda_uniform" else result.normal_
        return fill(recipe.reals[0], recipe.reals[-1], generator=generator)
    indices = torch.arange(result.numel(), device=result.device).as_strided(size, index_stride)
    return result.copy_(values_at(recipe, seed, position, indices))


draw = _define(
    "draw(Tensor reservation, SymInt slot, SymInt[] size, SymInt[] index_stride, str formula,"
    " ScalarType dtype, int[] spread, float[] reals, SymInt[] integers) -> Tensor",
    _draw,
    lambda reservation, slot, size, index_stride, formula, dtype, *rest: reservation.new_empty(
        size, dtype=dtype
    ),
    _ANY_LAYOUT,
)


def _aten_draw(
    after: torch.Tensor | None,
    method: str,
    size: list[int],
    stride: list[int],
    *operands: Any,
    **options: Any,
) -> torch.Tensor:
    blank = torch.empty_strided(size, stride, **options)
    drawn = draw_with_aten(method, blank, *operands)
    has_gaps = drawn.untyped_storage().nbytes() != drawn.numel() * drawn.itemsize
    return drawn.clone() if has_gaps else drawn


def _fake_aten_draw(
    after: torch.Tensor | None,
    method: str,
    size: list[int],
    stride: list[int],
    *operands: Any,
    dtype: torch.dtype,
    device: torch.device,
    pin_memory: bool,
) -> torch.Tensor:
    blank = torch.empty_strided(size, stride, dtype=dtype, device=device)
    return torch.empty_like(blank, dtype=mask_dtype(device) if method == "dropout" else dtype)


aten_draw = _define(
    "aten_draw(Tensor? after, str method, SymInt[] size, SymInt[] stride, float[] reals,"
    " SymInt[] integers, Tensor? first, Tensor? second,"
    " *, ScalarType dtype, Device device, bool pin_memory) -> Tensor",
    _aten_draw,
    _fake_aten_draw,
    _SEEDED,
    torch.Tag.needs_fixed_stride_order,
)


def _alias(operand: torch.Tensor, after: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.aten.alias.default(operand)


wait = _define(
    "wait(Tensor(a) operand, Tensor? after) -> Tensor(a)",
    _alias,
    _alias,
    torch.Tag.needs_exact_strides,
)


def _token(result: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device=device)


done = _define("done(Tensor result, str device) -> Tensor", _token, _token, _ANY_LAYOUT)

# Inductor's own assertion may land in an OpenMP region, where it would end the process.
check = _define(
    "check(Tensor valid, str message) -> ()",
    _compat.assert_async,
    lambda valid, message: None,
    _ANY_LAYOUT,
)

for _operator in (reserve, done, check):
    has_side_effect(_operator)
