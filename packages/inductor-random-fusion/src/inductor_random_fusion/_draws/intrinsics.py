"""Steps of a draw that Inductor's own ops cannot state exactly, each in all of its forms."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

# Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
LOW_WORD = 0xFFFFFFFF


@dataclass(frozen=True)
class Intrinsic:
    """The result has the dtype of the last operand."""

    plain: Callable[..., Any]
    """What it means, in torch ops. Also its form on the CPU, unless there is ``cpp``."""
    ptx: str | Callable[..., Any]
    """``$0`` is the result, ``$1`` the first operand, and ``TYPE`` stands for f32 or f64.

    A function gets a way to emit such text, and then the operands.
    """
    cpp: str = ""
    """A lambda over scalars."""


def _philox_word(
    seed: torch.Tensor,
    position: torch.Tensor,
    subsequence_low: torch.Tensor,
    subsequence_high: torch.Tensor,
    lane: torch.Tensor,
) -> torch.Tensor:
    parts = (position, position >> 32, subsequence_low, subsequence_high, seed, seed >> 32)
    c0, c1, c2, c3, k0, k1 = (part.long() & LOW_WORD for part in parts)
    for _ in range(ROUNDS):
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1 = ((second >> 32) ^ c1 ^ k0) & LOW_WORD, second & LOW_WORD
        c2, c3 = ((first >> 32) ^ c3 ^ k1) & LOW_WORD, first & LOW_WORD
        k0, k1 = k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
    even = lane % 2 == 0
    return torch.where(lane < 2, torch.where(even, c0, c1), torch.where(even, c2, c3)).int()


def _half_round_ptx(round_number: int, half: int) -> str:
    key_step = round_number * KEY_STEPS[half] & LOW_WORD
    return (
        "{ .reg .b32 k0, k1, kept, factor, unused, low, high; .reg .b64 product; "
        "mov.b64 {k0, k1}, $1; mov.b64 {unused, kept}, $2; mov.b64 {factor, unused}, $3; "
        f"mul.wide.u32 product, factor, {MULTIPLIERS[1 - half]}; mov.b64 {{low, high}}, product; "
        f"add.u32 k{half}, k{half}, {key_step}; xor.b32 kept, kept, k{half}; "
        "xor.b32 high, high, kept; mov.b64 $0, {high, low}; }"
    )


def _philox_word_on_gpu(
    assemble: Callable[..., Any], seed: Any, position: Any, low: Any, high: Any, lane: Any
) -> Any:
    # A step for each half of each round, with the lane left to the end: LLVM merges equal steps
    # of elements that share a block, where it could not see into one long piece of assembly.
    halves = position, (high.long() << 32) | (low.long() & LOW_WORD)
    for number in range(ROUNDS):
        halves = (
            assemble(_half_round_ptx(number, 0), seed, *halves),
            assemble(_half_round_ptx(number, 1), seed, *reversed(halves)),
        )
    return assemble(
        "{ .reg .b32 w0, w1, w2, w3; .reg .pred chosen; "
        "mov.b64 {w0, w1}, $1; mov.b64 {w2, w3}, $2; "
        + "".join(
            f"setp.eq.u32 chosen, $3, {n}; selp.b32 w0, w{n}, w0, chosen; " for n in (1, 2, 3)
        )
        + "mov.b32 $0, w0; }",
        *halves,
        lane,
    )


PHILOX_WORD = Intrinsic(
    _philox_word,
    ptx=_philox_word_on_gpu,
    cpp=f"""[](uint64_t seed, uint64_t position, uint32_t low, uint32_t high, int lane) {{
    uint32_t c[4] = {{uint32_t(position), uint32_t(position >> 32), low, high}};
    uint32_t k0 = seed, k1 = seed >> 32;
    for (int round = 0; round < {ROUNDS}; ++round, k0 += {KEY_STEPS[0]}u, k1 += {KEY_STEPS[1]}u) {{
        uint64_t first = c[0] * {MULTIPLIERS[0]}ull, second = c[2] * {MULTIPLIERS[1]}ull;
        c[0] = (second >> 32) ^ c[1] ^ k0, c[1] = second;
        c[2] = (first >> 32) ^ c[3] ^ k1, c[3] = first;
    }}
    return int32_t(c[lane & 3]);
}}""",
)


def _halves(value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (value >> 32) & LOW_WORD, value & LOW_WORD


def _scale_to_range(bits: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    (bits_top, bits_rest), (span_top, span_rest) = _halves(bits), _halves(high - low)
    carry, middle = _halves(bits_top * span_rest + _halves(bits_rest * span_rest)[0])
    return low + bits_top * span_top + carry + _halves(bits_rest * span_top + middle)[0]


SCALE_TO_RANGE = Intrinsic(
    _scale_to_range,
    ptx="{ .reg .b64 span; sub.u64 span, $3, $2; mad.hi.u64 $0, $1, span, $2; }",
    cpp="""[](uint64_t bits, uint64_t low, uint64_t high) {
    return int64_t(low + uint64_t((unsigned __int128)bits * (high - low) >> 64));
}""",
)


def _unsigned_remainder(bits: Any, span: Any) -> Any:
    # Halving makes the signed division safe, and leaves at most one span too many.
    quotient = ((bits >> 1) & (2**63 - 1)) // span * (span > 0).to(torch.int64) * 2
    rest = bits - quotient * span
    return rest - span * ((rest ^ -(2**63)) >= (span ^ -(2**63))).to(torch.int64)


UNSIGNED_REMAINDER = Intrinsic(_unsigned_remainder, "rem.u64 $0, $1, $2;")


def _logarithm(value: Any) -> Any:
    """For positive, normal numbers. In C++, a call of the library costs more than Philox does."""
    if value.dtype == torch.float64:
        return value.log()
    bits = value.view(torch.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # Leaves a mantissa from sqrt(1/2) to sqrt(2).
    mantissa = (bits - exponent * 2**23).view(torch.float32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = (((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2.0
    return series * ratio + exponent.to(torch.float32) * math.log(2)


LOGARITHM = Intrinsic(_logarithm, lambda assemble, value: value.log())

# Naming the rounding keeps the GPU's compilers from merging or approximating these.
PRODUCT = Intrinsic(lambda a, b: a * b, "mul.rn.TYPE $0, $1, $2;")
MULTIPLY_ADD = Intrinsic(lambda a, b, c: a * b + c, "fma.rn.TYPE $0, $1, $2, $3;")
FAST_SINE = Intrinsic(lambda a: a.sin(), "sin.approx.f32 $0, $1;")
FAST_COSINE = Intrinsic(lambda a: a.cos(), "cos.approx.f32 $0, $1;")

# One Newton step gives sqrt.rn's result for zero and for numbers of ordinary size, without the
# branch that sqrt.rn has for the others.
SQUARE_ROOT = Intrinsic(
    lambda a: a.sqrt(),
    "{ .reg .f32 inverse, root, error; .reg .pred zero; "
    "rsqrt.approx.ftz.f32 inverse, $1; mul.rn.f32 root, $1, inverse; "
    "mul.rn.f32 inverse, inverse, 0.5; neg.f32 error, root; fma.rn.f32 error, error, root, $1; "
    "fma.rn.f32 root, error, inverse, root; setp.eq.f32 zero, $1, 0.0; "
    "selp.f32 $0, $1, root, zero; }",
)
