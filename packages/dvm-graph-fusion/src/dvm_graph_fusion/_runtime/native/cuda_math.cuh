// The op table's functions for the CUDA machine. NVRTC compiles this, with no headers.
#pragma once
#include "bytecode.h"

using Real = float;

#define DVM_MEMBER __device__ __forceinline__
#define FOR_EACH(n, count) _Pragma("unroll") for (int n = 0; n < (count); ++n)
#define FOR_EACH_ROLLED(n, count) \
  DVM_ROLLED                      \
  for (int n = 0; n < (count); ++n)

// The interpreter keeps its slow paths short. A specialized build must see through all of them.
#ifdef DVM_STEPS
constexpr bool IS_SPECIALIZED = true;
#define DVM_ROLLED _Pragma("unroll")
#define DVM_OUTLINED DVM_INLINE
#else
constexpr bool IS_SPECIALIZED = false;
constexpr int DVM_THREADS = 1024;
constexpr bool DVM_WHOLE_TILES = false, DVM_WHOLE_RUNS = false;
#define DVM_ROLLED _Pragma("unroll 1")
#define DVM_OUTLINED __device__ __noinline__
#endif

DVM_INLINE float as_float(unsigned bits) { return __uint_as_float(bits); }

#define X(name, function) \
  DVM_INLINE float v_##name(float a) { return function(a); }
X(exp, expf)
X(log, logf)
X(tanh, tanhf)
X(erf, erff)
X(rsqrt, rsqrtf)
X(sqrt, sqrtf)
X(floor, floorf)
X(ceil, ceilf)
X(trunc, truncf)
X(round, rintf)
X(abs, fabsf)
X(sin, sinf)
X(cos, cosf)
X(expm1, expm1f)
X(log1p, log1pf)
#undef X

DVM_INLINE float v_pow(float a, float b) { return powf(a, b); }
__device__ __noinline__ float v_fmod(float a, float b) { return fmodf(a, b); }

DVM_INLINE float v_quick_reciprocal(float a) { return __fdividef(1.0f, a); }

#if __CUDA_ARCH__ >= 800
#define X(name, instruction, symbol)                            \
  DVM_INLINE float v_##name(float a, float b) {                 \
    asm(instruction ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); \
    return a;                                                   \
  }
#else
#define X(name, instruction, symbol) \
  DVM_INLINE float v_##name(float a, float b) { return a != a || a symbol b ? a : b; }
#endif
X(maximum, "max", >)
X(minimum, "min", <)
#undef X

DVM_INLINE Int v_to_int32(float a) { return int(a); }
DVM_INLINE Int v_to_int64(float a) { return Int(a); }

// 16-bit values travel in pairs, the first in the low half.
DVM_INLINE unsigned pack_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto rounded = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
#endif
}

DVM_INLINE unsigned pack_float16(float low, float high) {
  unsigned pair;
  asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

DVM_INLINE unsigned pack_bools(const float* four) {
  return (four[0] != 0) | (four[1] != 0) << 8 | (four[2] != 0) << 16 | (four[3] != 0) << 24;
}

DVM_INLINE float from_float16(unsigned bits) {
  float value;
  asm("{ .reg .f16 h; mov.b16 h, %1; cvt.f32.f16 %0, h; }"
      : "=f"(value)
      : "h"((unsigned short)bits));
  return value;
}

DVM_INLINE float v_round_bfloat16(float a) { return as_float(pack_bfloat16(0.0f, a)); }
DVM_INLINE float v_round_float16(float a) { return from_float16(pack_float16(a, 0.0f)); }

// As in eager on CUDA: the first gives an arbitrary value, and the second is a device assertion.
DVM_INLINE Int division_by_zero() { return -1; }
DVM_INLINE Int index_out_of_bounds() { return __trap(), 0; }

#include "functions.h"

// One value of either machine type. A float is in the low half.
DVM_INLINE Int to_word(float value) { return __float_as_uint(value); }
DVM_INLINE Int to_word(Int value) { return value; }
DVM_INLINE void from_word(Int word, float& value) { value = as_float(unsigned(word)); }
DVM_INLINE void from_word(Int word, Int& value) { value = word; }

// Any elementwise op, on one element. Narrow values and all integers go through here.
DVM_OUTLINED Int apply_to_words(int opcode, Int first, Int second, Int third) {
  switch (opcode) {
#define X(OPCODE, arity, In, Out, is_long, expression)              \
  case OPCODE: {                                                    \
    In a, b, c;                                                     \
    from_word(first, a), from_word(second, b), from_word(third, c); \
    return to_word(Out(expression));                                \
  }
    DVM_FLOAT_OPS(X)
    DVM_INT_OPS(X)
#undef X
  }
  return 0;
}

DVM_INLINE Int read_word(const char* from, int kind) {
  switch (kind) {
    case KIND_FLOAT32: return *reinterpret_cast<const unsigned*>(from);
    case KIND_BFLOAT16: return unsigned(*reinterpret_cast<const unsigned short*>(from)) << 16;
    case KIND_FLOAT16: return to_word(from_float16(*reinterpret_cast<const unsigned short*>(from)));
    case KIND_BOOL: return to_word(*from ? 1.0f : 0.0f);
    case KIND_INT32: return *reinterpret_cast<const int*>(from);
    default: return *reinterpret_cast<const Int*>(from);
  }
}

DVM_INLINE void write_word(char* to, int kind, Int word) {
  const float value = as_float(unsigned(word));
  switch (kind) {
    case KIND_BFLOAT16: *reinterpret_cast<unsigned short*>(to) = pack_bfloat16(value, 0.0f); break;
    case KIND_FLOAT16: *reinterpret_cast<unsigned short*>(to) = pack_float16(value, 0.0f); break;
    case KIND_BOOL: *to = value != 0.0f; break;
    case KIND_INT64: *reinterpret_cast<Int*>(to) = word; break;
    default: *reinterpret_cast<unsigned*>(to) = unsigned(word);
  }
}
