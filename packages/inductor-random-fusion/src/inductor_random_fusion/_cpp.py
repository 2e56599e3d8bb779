"""Writes intrinsics into Inductor's C++ kernels.

Inductor's ``inline_asm_elementwise`` exists for Triton alone. While we compile, its C++ backend
takes it too, with the C++ form of one of our intrinsics as the text.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from . import _compat
from ._intrinsics import KEY_STEPS, MULTIPLIERS, PHILOX_WORD, ROUNDS, SCALE_TO_RANGE
from ._shared.patching import wrapped
from ._shared.switch import Switch

_OURS = (PHILOX_WORD.cpp, SCALE_TO_RANGE.cpp)

# Each 128 bits of a register hold one block, so a round is a multiply, a shuffle, a shift and two
# exclusive ors. One pass serves the four elements there if they share a block; otherwise each
# gets a pass of its own.
_X86_PHILOX = """[&]() {{
    using Register = __m{bits}i;
    auto pick = [](Register words, Register lanes) {{
        return (Register){mm}_permutevar_ps((__m{bits})words, lanes);
    }};
    auto repeat = [](uint64_t even, uint64_t odd) {{
        return {mm}_unpacklo_epi64({splat64}(even), {splat64}(odd));
    }};
    auto philox = [&](Register low, Register high) {{
        Register key = repeat(uint32_t({seed}), uint64_t({seed}) >> 32);
        Register block = {mm}_unpacklo_epi64({splat64}({position}), {mm}_unpacklo_epi32(low, high));
        _Pragma("GCC unroll {rounds}")
        for (int round = 0; round < {rounds}; ++round) {{
            Register products = {mm}_mul_epu32(block, repeat({multipliers[0]}, {multipliers[1]}));
            block = (Register){mm}_permute_ps((__m{bits})products, 0x1B)
                ^ {mm}_srli_epi64(block, 32) ^ key;
            key = {mm}_add_epi32(key, repeat({key_steps[0]}, {key_steps[1]}));
        }}
        return block;
    }};
    using Words = at::vec::VectorizedN<int32_t, {registers}>;
    Words lows({low}), highs({high}), lanes({lane}), result;
    for (int at = 0; at < {registers}; ++at) {{
        Register low = pick(lows[at], Register{{}}), high = pick(highs[at], Register{{}});
        Register words = pick(philox(low, high), lanes[at]);
        Register apart = (low ^ Register(lows[at])) | (high ^ Register(highs[at]));
        if ({any_apart}) {{
            for (int member = 1; member < 4; ++member) {{
                Register from = {mm}_set1_epi32(member);
                Register own = pick(philox(pick(lows[at], from), pick(highs[at], from)), lanes[at]);
                uint64_t word = 0xFFFFFFFFull << member % 2 * 32;
                Register here = member < 2 ? repeat(word, 0) : repeat(0, word);
                words = (words & ~here) | (own & here);
            }}
        }}
        result[at] = words;
    }}
    return {result_type}(result);
}}()"""

_X86_NAMES = {
    "CPU_CAPABILITY_AVX512": {
        "mm": "_mm512",
        "splat64": "_mm512_set1_epi64",
        "any_apart": "_mm512_test_epi32_mask(apart, apart)",
    },
    "CPU_CAPABILITY_AVX2": {
        "mm": "_mm256",
        "splat64": "_mm256_set1_epi64x",
        "any_apart": "!_mm256_testz_si256(apart, apart)",
    },
}


def _vector_philox(kernel: Any, names: dict[str, str], operands: Sequence[Any]) -> str:
    bits = kernel.vec_isa.bit_width()
    return _X86_PHILOX.format(
        **dict(zip(("seed", "position", "low", "high", "lane"), operands, strict=True)),
        **names,
        bits=bits,
        registers=-(-kernel.tiling_factor * 32 // bits),
        result_type=_compat.cpp_vector_type(kernel, torch.int32),
        rounds=ROUNDS,
        multipliers=MULTIPLIERS,
        key_steps=KEY_STEPS,
    )


def _lane_by_lane(kernel: Any, scalar: str, operands: Sequence[Any], dtype: torch.dtype) -> str:
    lines, arguments = ["[&]() {"], []
    for place, operand in enumerate(operands):
        if operand.is_vec:
            element = _compat.DTYPE_TO_CPP[operand.dtype]
            lines.append(f"{element} in{place}[{operand}.size()]; {operand}.store(in{place});")
        arguments.append(f"in{place}[at]" if operand.is_vec else str(operand))
    vector = _compat.cpp_vector_type(kernel, dtype)
    lines += [
        f"{_compat.DTYPE_TO_CPP[dtype]} out[{vector}::size()] = {{}};",
        f"for (int at = 0; at < {kernel.tiling_factor}; ++at)",
        f"    out[at] = {scalar}({', '.join(arguments)});",
        f"return {vector}::loadu(out); }}()",
    ]
    return "\n".join(lines)


def _emit(original: Callable[..., Any], handler: Any, *operands: Any, **options: Any) -> Any:
    scalar = options.get("asm")
    if scalar not in _OURS:
        return original(handler, *operands, **options)
    if not any(operand.is_vec for operand in operands):
        return f"{scalar}({', '.join(map(str, operands))})"
    kernel = _compat.V.kernel
    if scalar == PHILOX_WORD.cpp and not any(operand.is_vec for operand in operands[:2]):
        for macro in kernel.vec_isa.build_macro():
            if macro in _X86_NAMES:
                return _vector_philox(kernel, _X86_NAMES[macro], operands)
    return _lane_by_lane(kernel, scalar, operands, options["dtype"])


def _install(patches: ExitStack) -> None:
    patches.enter_context(wrapped(_compat.CppOverrides, "inline_asm_elementwise", _emit))


CPP_INTRINSICS: Switch[None] = Switch(_install)
"""Held open for each graph that is lowered, since a backward graph may come after disable()."""
