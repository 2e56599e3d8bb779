"""Turns Philox words into values.

Each formula is written once, over a ``Machine``. With tensors as values it is the reference
that runs outside Inductor; with Inductor's values it becomes Triton or C++.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .. import _compat
from . import intrinsics
from .intrinsics import LOW_WORD, Intrinsic
from .recipe import Int, Recipe, Spread

Value = Any
"""A tensor, or something with the same operators."""

_SIGN = -(2**31)


class Machine(Protocol):
    seed: Value
    position: Value

    def constant(self, value: float | Int, dtype: torch.dtype) -> Value: ...

    def where(self, condition: Value, chosen: Value, other: Value) -> Value: ...

    def call(self, intrinsic: Intrinsic, *operands: Value) -> Value: ...


@dataclass(frozen=True)
class Block:
    """The Philox block of each element, and which of the elements that share it this one is."""

    machine: Machine
    position: Value
    subsequence: Value
    member: Value

    def word(self, lane: Value) -> Value:
        """One of the four words, as the int32 with the same bits."""
        if self.subsequence.dtype == torch.int64:
            low, high = self.subsequence.int(), (self.subsequence >> 32).int()
        else:
            low, high = self.subsequence, self.machine.constant(0, torch.int32)
        return self.machine.call(
            intrinsics.PHILOX_WORD, self.machine.seed, self.position, low, high, lane
        )

    def word_pair(self, first: Value) -> tuple[Value, Value]:
        return self.word(first), self.word(first + 1)

    def double_word(self, half: Value) -> Value:
        top, rest = self.word_pair(half * 2)
        return (top.long() << 32) | _unsigned(rest)


def _divide(value: Value, divisor: int) -> tuple[Value, Value]:
    if divisor == 1:
        return value, value & 0
    if divisor.bit_count() == 1:
        return value >> (divisor.bit_length() - 1), value & (divisor - 1)
    quotient = value // divisor
    return quotient, value - quotient * divisor


def locate(machine: Machine, spread: Spread, index: Value) -> Block:
    """Find the block of each element.

    Neighbours that share a block get the same expression for it. That is how the GPU's compiler
    comes to compute it once, whatever the tiling, and no value depends on its doing so.
    """
    if not spread.threads:
        subsequence, member = _divide(index, spread.per_block)
        return Block(machine, machine.position, subsequence, member.int())
    run, place = _divide(index, spread.run)
    visit, thread = _divide(run, spread.threads)
    if spread.run >= spread.per_block:
        step, member = _divide(place, spread.per_block)
        step = step + visit * (spread.run // spread.per_block)
    else:
        step, member = _divide(visit, spread.per_block // spread.run)
        member = member * spread.run + place
    return Block(machine, machine.position + step.long(), thread.int(), member.int())


def _unsigned(word: Value) -> Value:
    return word.long() & LOW_WORD


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def rounded(value: float, dtype: torch.dtype) -> float:
    """``value`` as C++ converts a double to ``dtype``: 16-bit floats go through float32."""
    with _compat.disable_current_modes():
        exact = torch.tensor(value, dtype=torch.float64, device="cpu")
        return exact.to(working_dtype(dtype)).to(dtype).item()


def _round(value: Value, dtype: torch.dtype) -> Value:
    """Round now: fused neighbours would otherwise see more bits than ``dtype`` holds."""
    return value if value.dtype == dtype else value.to(dtype).to(value.dtype)


def _mask(block: Block, recipe: Recipe) -> Value:
    """True where the word, unsigned, is below a threshold from 0 to 2**32."""
    (threshold,) = map(int, recipe.integers)
    ordered = block.word(block.member) ^ _SIGN
    below = ordered <= threshold - 1 + _SIGN if threshold else ordered < _SIGN
    # In C++, only floats become bytes by vector instructions.
    return below if recipe.dtype == torch.bool else below.to(torch.float32)


def _top_bits(bits: Value, count: int) -> Value:
    return (bits >> (bits.dtype.itemsize * 8 - count)) & (2**count - 1)


def _portable_uniform(block: Block, recipe: Recipe) -> Value:
    machine, dtype = block.machine, working_dtype(recipe.dtype)
    low, span, largest = recipe.reals
    if dtype == torch.float64:
        unit = _top_bits(block.double_word(block.member), 53).to(dtype) * 2.0**-53
    else:
        unit = _top_bits(block.word(block.member), 24).to(dtype) * 2.0**-24
    if (low, span) == (0, 1) and recipe.dtype == dtype:
        return unit
    value = machine.call(intrinsics.PRODUCT, unit, machine.constant(span, dtype)) + low
    value = _round(value, recipe.dtype)
    return machine.where(value <= largest, value, machine.constant(largest, dtype))


def _sine(machine: Machine, phase: Value, bits: int, dtype: torch.dtype) -> Value:
    """The sine of ``phase / 2**bits`` turns. Folding it into half a turn as an integer is exact."""
    quarter = 2 ** (bits - 2)
    phase = ((phase + quarter) & (4 * quarter - 1)) - quarter
    phase = machine.where(phase > quarter, phase * -1 + 2 * quarter, phase)
    angle = phase.to(dtype) * (math.tau / 2**bits)
    if dtype == torch.float64:
        return angle.sin()
    # This much of Taylor's series reaches float32's precision, with no call and no branch.
    square, series = angle * angle, machine.constant(-1 / math.factorial(11), dtype)
    for power in (9, 7, 5, 3, 1):
        series = series * square + (-1) ** (power // 2) / math.factorial(power)
    return series * angle


def _portable_normal(block: Block, recipe: Recipe) -> Value:
    machine, dtype = block.machine, working_dtype(recipe.dtype)
    if dtype == torch.float64:
        halves = (machine.constant(half, torch.int32) for half in (0, 1))
        first, second = map(block.double_word, halves)
        radius_bits, angle_bits = 53, 53
    else:
        first, second = block.word_pair(block.member & 2)
        radius_bits, angle_bits = 31, 24
    unit = (_top_bits(first, radius_bits).to(dtype) + 0.5) * 2.0**-radius_bits
    radius = (machine.call(intrinsics.LOGARITHM, unit) * -2.0).sqrt()
    # A quarter of a turn makes the sine a cosine for odd elements.
    turn = (block.member & 1).to(second.dtype) << (angle_bits - 2)
    wave = _sine(machine, _top_bits(second, angle_bits) + turn, angle_bits, dtype)
    mean, std = recipe.reals
    return _round(radius * wave * std + mean, recipe.dtype)


def _portable_integer(block: Block, recipe: Recipe) -> Value:
    bounds = (block.machine.constant(bound, torch.int64) for bound in recipe.integers)
    return block.machine.call(intrinsics.SCALE_TO_RANGE, block.double_word(block.member), *bounds)


def _multiply_add(machine: Machine, value: Value, factor: float, term: float) -> Value:
    constants = (machine.constant(number, value.dtype) for number in (factor, term))
    return machine.call(intrinsics.MULTIPLY_ADD, value, *constants)


def _curand_fraction(machine: Machine, word: Value, whole: float = 1.0) -> Value:
    """cuRAND's float32 in (0, whole]."""
    step = whole * 2.0**-32
    return _multiply_add(machine, _unsigned(word).to(torch.float32), step, step / 2)


def _cuda_unit(block: Block, recipe: Recipe) -> Value:
    if recipe.dtype != torch.float64:
        return _curand_fraction(block.machine, block.word(block.member))
    first, second = map(_unsigned, block.word_pair(block.member * 2))
    bits = first ^ (second << 21)
    return _multiply_add(block.machine, bits.to(torch.float64), 2.0**-53, 2.0**-54)


def _cuda_uniform(block: Block, recipe: Recipe) -> Value:
    machine = block.machine
    low, span, high = recipe.reals
    value = _round(_multiply_add(machine, _cuda_unit(block, recipe), span, low), recipe.dtype)
    return machine.where(value == high, machine.constant(low, value.dtype), value)


def _cuda_normal(block: Block, recipe: Recipe) -> Value:
    machine = block.machine
    first, second = block.word_pair(block.member & 2)
    radius = machine.call(intrinsics.SQUARE_ROOT, _curand_fraction(machine, first).log() * -2.0)
    angle = _curand_fraction(machine, second, _FLOAT32_TAU)
    sine = machine.call(intrinsics.FAST_SINE, angle)
    cosine = machine.call(intrinsics.FAST_COSINE, angle)
    wave = machine.where((block.member & 1) == 0, sine, cosine)
    mean, std = recipe.reals
    value = _multiply_add(machine, machine.call(intrinsics.PRODUCT, wave, radius), std, mean)
    return _round(value, recipe.dtype)


def _cuda_integer(block: Block, recipe: Recipe) -> Value:
    low, high = (block.machine.constant(bound, torch.int64) for bound in recipe.integers)
    if recipe.spread.per_block == 4:
        return _unsigned(block.word(block.member)) % (high - low) + low
    bits = block.double_word(block.member)
    return block.machine.call(intrinsics.UNSIGNED_REMAINDER, bits, high - low) + low


_FLOAT32_TAU = rounded(math.tau, torch.float32)

FORMULAS: dict[str, Callable[[Block, Recipe], Value]] = {
    "mask": _mask,
    "portable_uniform": _portable_uniform,
    "portable_normal": _portable_normal,
    "portable_integer": _portable_integer,
    "cuda_unit": _cuda_unit,
    "cuda_uniform": _cuda_uniform,
    "cuda_normal": _cuda_normal,
    "cuda_integer": _cuda_integer,
}
