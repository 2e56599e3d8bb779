"""Writes intrinsics into Inductor's C++ kernels.

Inductor's ``inline_asm_elementwise`` exists for Triton alone. While we compile, its C++ backend
takes it too, with the C++ form of one of our intrinsics as the text.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from .. import _compat
from .._draws.intrinsics import KEY_STEPS, MULTIPLIERS, PHILOX_WORD, ROUNDS, SCALE_TO_RANGE
from .._shared.life_cycle import Switch
from .._shared.patching import wrapped

_OURS = (PHILOX_WORD.cpp, SCALE_TO_RANGE.cpp)

_X86_HELPERS = """
    using Register = __m{bits}i;
    using Words = at::vec::VectorizedN<int32_t, {registers}>;
    auto pick = [](Register words, Register lanes) {{
        return (Register){mm}_permutevar_ps((__m{bits})words, lanes);
    }};
    auto repeat = [](uint64_t even, uint64_t odd) {{
        return {mm}_unpacklo_epi64({splat64}(even), {splat64}(odd));
    }};
"""

# Each 128 bits of a register hold one block, so a round is a multiply, a shuffle, a shift and two
# exclusive ors. One pass serves the four elements there if they share a block; otherwise each
# gets a pass of its own.
_X86_BLOCKS = """
    auto philox = [&](Register low, Register high) __attribute__((always_inline)) {{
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
    Words lows({low}), highs({high});
    struct {{ Register of[{registers}][4]; }} blocks;
    _Pragma("GCC unroll 4")
    for (int at = 0; at < {registers}; ++at) {{
        Register low = pick(lows[at], Register{{}}), high = pick(highs[at], Register{{}});
        Register apart = (low ^ Register(lows[at])) | (high ^ Register(highs[at]));
        Register* own = blocks.of[at];
        own[0] = own[1] = own[2] = own[3] = philox(low, high);
        if ({any_apart}) {{
            _Pragma("GCC unroll 3")
            for (int member = 1; member < 4; ++member) {{
                Register from = {mm}_set1_epi32(member);
                own[member] = philox(pick(lows[at], from), pick(highs[at], from));
            }}
        }}
    }}
    return blocks;
"""

_X86_WORD = """
    Words lanes({lane}), words;
    _Pragma("GCC unroll 4")
    for (int at = 0; at < {registers}; ++at) {{
        auto word = [&](int member) {{ return pick({blocks}.of[at][member], lanes[at]); }};
        Register even = repeat(0xFFFFFFFF, 0xFFFFFFFF), front = repeat(~0ull, 0);
        words[at] = (((word(0) & even) | (word(1) & ~even)) & front)
            | (((word(2) & even) | (word(3) & ~even)) & ~front);
    }}
    return {result_type}(words);
"""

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
    fields = names | dict(zip(("seed", "position", "low", "high", "lane"), operands, strict=True))

    def expression(body: str, **more: Any) -> str:
        registers = -(-kernel.tiling_factor * 32 // bits)
        code = (_X86_HELPERS + body).format(**fields, **more, bits=bits, registers=registers)
        return f"[&]() __attribute__((always_inline)) {{{code}}}()"

    # A variable of its own, so that the two words of a normal or an integer share it.
    code = expression(_X86_BLOCKS, rounds=ROUNDS, multipliers=MULTIPLIERS, key_steps=KEY_STEPS)
    blocks = kernel.cse.generate(kernel.compute, code, dtype=torch.int32)
    result_type = _compat.cpp_vector_type(kernel, torch.int32)
    return expression(_X86_WORD, blocks=blocks, result_type=result_type)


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
