// The op table's functions for the CUDA machine. NVRTC compiles this, with no headers.
#pragma once
#include "bytecode.h"

template <class V>
using Lane = V;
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
constexpr bool DVM_WHOLE_TILES = false, DVM_WHOLE_RUNS = false, DVM_PREFETCHES = false;
#define DVM_ROLLED _Pragma("unroll 1")
#define DVM_OUTLINED __device__ __noinline__
#endif

DVM_INLINE float as_float(unsigned bits) { return __uint_as_float(bits); }

DVM_INLINE double as_double(Int bits) { return __longlong_as_double(bits); }
DVM_INLINE unsigned bits_of(float value) { return __float_as_uint(value); }
DVM_INLINE Int bits_of(double value) { return __double_as_longlong(value); }

#define X(name)                                             \
  DVM_INLINE float v_##name(float a) { return name##f(a); } \
  DVM_OUTLINED double v_##name(double a) { return name(a); }
// clang-format off
X(exp) X(exp2) X(log) X(log2) X(log10) X(log1p) X(erfc) X(rsqrt) X(sqrt) X(floor) X(ceil) X(trunc)
X(tan) X(asin) X(acos) X(atan) X(tanh) X(atanh)
// clang-format on
#undef X

// The library's code for large angles is long, so all of a thread's elements share one copy of it.
#define X(name)                                                            \
  __device__ __noinline__ float far_##name(float a) { return name##f(a); } \
  DVM_INLINE float v_##name(float a) {                                     \
    return !(fabsf(a) >= 105615.0f) ? name##f(a) : far_##name(a);          \
  }                                                                        \
  DVM_OUTLINED double v_##name(double a) { return name(a); }
X(sin)
X(cos)
#undef X

#define X(name)                                                         \
  DVM_INLINE float v_##name(float a, float b) { return name##f(a, b); } \
  DVM_OUTLINED double v_##name(double a, double b) { return name(a, b); }
X(pow)
X(copysign)
#undef X

DVM_OUTLINED double v_atan2(double a, double b) { return atan2(a, b); }
DVM_INLINE float v_round(float a) { return rintf(a); }
DVM_INLINE double v_round(double a) { return rint(a); }
DVM_INLINE float v_abs(float a) { return fabsf(a); }
DVM_INLINE double v_abs(double a) { return fabs(a); }
DVM_OUTLINED double v_erf(double a) { return erf(a); }
DVM_OUTLINED double v_expm1(double a) { return expm1(a); }

// The coefficients are from the highest power down.
template <class... Rest>
DVM_INLINE float polynomial(float x, float sum, Rest... rest) {
  return ((sum = fmaf(sum, x, rest)), ...);
}

// One instruction each, within 2 ulp. A subnormal result is 0.
#define X(name, instruction)                              \
  DVM_INLINE float name(float a) {                        \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(a)); \
    return a;                                             \
  }
X(quick_exp2, "ex2")
X(quick_rsqrt, "rsqrt")
X(v_quick_reciprocal, "rcp")
#undef X

// These seven are our own, since NVRTC's give other bits from one version to the next, and a
// shipped interpreter must agree with the builds of the installed NVRTC. The first two are within 3
// ulp.
DVM_INLINE float v_erf(float a) {
  // Minimax fits: of erf(a) / a - 1 up to 1, and of log2(erfc(a)) / a from there on.
  const float near = polynomial(a * a, 7.85381e-05f, -0.000801018f, 0.0051883264f, -0.026853811f,
                                0.112835854f, -0.37612626f, 0.12837917f);
  const float size = fabsf(a);
  const float far = polynomial(size, -2.0389982e-05f, 0.0005082993f, -0.0054312204f, 0.034661405f,
                               -0.15371777f, -0.91605127f, -1.6283658f);
  return size > 1.0f ? copysignf(1.0f - quick_exp2(size * far), a) : fmaf(near, a, a);
}

DVM_INLINE float v_expm1(float a) {
  const float series = polynomial(a, 1.0f / 3628800, 1.0f / 362880, 1.0f / 40320, 1.0f / 5040,
                                  1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f);
  return fabsf(a) < 1.0f ? copysignf(fmaf(series * a, a, a), a) : expf(a) - 1.0f;
}

// Half of exp(size), which may be finite where the whole is not.
template <class T>
DVM_INLINE T half_exp(T size) {
  const T root = v_exp(0.5f * size);
  return 0.5f * root * root;
}

// From here on exp(-a) is lost beside exp(a), as 1 is beside the square of the second.
constexpr float LARGE_EXPONENT = 20, LARGE_ARGUMENT = 0x1p28f;
constexpr double LOG_2 = 0.69314718055994531;

template <class T>
DVM_OUTLINED T v_sinh(T a) {
  if (v_abs(a) > LARGE_EXPONENT) return v_copysign(half_exp(v_abs(a)), a);
  const T grown = v_expm1(v_abs(a));
  return v_copysign(0.5f * (grown + grown / (grown + 1.0f)), a);
}

template <class T>
DVM_OUTLINED T v_cosh(T a) {
  if (v_abs(a) > LARGE_EXPONENT) return half_exp(v_abs(a));
  const T power = v_exp(v_abs(a));
  return 0.5f * power + 0.5f / power;
}

template <class T>
DVM_OUTLINED T v_asinh(T a) {
  const T size = v_abs(a);
  if (size > LARGE_ARGUMENT) return v_copysign(v_log(size) + T(LOG_2), a);
  return v_copysign(v_log1p(size + a * a / (1.0f + v_sqrt(1.0f + a * a))), a);
}

template <class T>
DVM_OUTLINED T v_acosh(T a) {
  if (a > LARGE_ARGUMENT) return v_log(a) + T(LOG_2);
  const T excess = a - 1.0f;
  return v_log1p(excess + v_sqrt(excess) * v_sqrt(a + 1.0f));
}

DVM_INLINE float v_atan2(float a, float b) {
  constexpr float PI = 3.14159265f;
  const float low = fminf(fabsf(a), fabsf(b)), high = fmaxf(fabsf(a), fabsf(b));
  float angle = atanf(high == 0.0f ? 0.0f : low == high ? 1.0f : low / high);
  if (fabsf(a) > fabsf(b)) angle = 0.5f * PI - angle;
  if (__float_as_int(b) < 0) angle = PI - angle;
  return a != a || b != b ? a + b : copysignf(angle, a);
}

__device__ __noinline__ float v_fmod(float a, float b) { return fmodf(a, b); }
__device__ __noinline__ double v_fmod(double a, double b) { return fmod(a, b); }

DVM_INLINE double v_quick_reciprocal(double a) { return 1.0 / a; }

#if __CUDA_ARCH__ >= 800
#define X(name, instruction, function)                          \
  DVM_INLINE float v_##name(float a, float b) {                 \
    asm(instruction ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); \
    return a;                                                   \
  }
#else
#define X(name, instruction, function) \
  DVM_INLINE float v_##name(float a, float b) { return a != a || b != b ? a + b : function(a, b); }
#endif
X(maximum, "max", fmaxf)
X(minimum, "min", fminf)
#undef X

DVM_INLINE double v_maximum(double a, double b) { return a != a || b != b ? a + b : fmax(a, b); }
DVM_INLINE double v_minimum(double a, double b) { return a != a || b != b ? a + b : fmin(a, b); }
DVM_INLINE float v_max_abs(float a, float b) { return v_maximum(fabsf(a), fabsf(b)); }

template <class T>
DVM_INLINE Int v_to_int32(T a) {
  return int(a);
}
template <class T>
DVM_INLINE Int v_to_int64(T a) {
  return Int(a);
}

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

DVM_INLINE float from_float16(unsigned bits) {
  float value;
  asm("{ .reg .f16 h; mov.b16 h, %1; cvt.f32.f16 %0, h; }"
      : "=f"(value)
      : "h"((unsigned short)bits));
  return value;
}

DVM_INLINE float from_bfloat16(unsigned bits) { return as_float(bits << 16); }
DVM_INLINE unsigned to_bfloat16(float value) { return pack_bfloat16(value, 0.0f); }
DVM_INLINE unsigned to_float16(float value) { return pack_float16(value, 0.0f); }

#include "dtypes.h"

template <int Kind>
DVM_INLINE float v_round(float a) {
  if constexpr (Kind == KIND_BFLOAT16) return as_float(pack_bfloat16(0.0f, a));
  else return wrap<Kind>(a);
}

// A byte in the last place of 2^23 is a float already, which spares the slow conversion unit.
template <int Shift, int Bits, unsigned Sign>
DVM_INLINE float read_field(unsigned word, int n) {
  const unsigned fields = (word >> Shift & ((1u << Bits) - 1) * 0x1010101u) ^ Sign * 0x1010101u;
  return as_float(__byte_perm(fields, 0x4b000000u, 0x7650 + n)) - (0x1p23f + Sign);
}

// The nth element in four bytes of a tensor.
template <int Kind>
DVM_INLINE float unpack(unsigned word, int n) {
  using Stored = typename Dtype<Kind>::Stored;
#define X(NAME, ...) \
  if constexpr (Kind == KIND_##NAME) return read_field<__VA_ARGS__>(word, n);
  DVM_READINGS(X)
#undef X
  if constexpr (Kind == KIND_FLOAT32) return as_float(word);
  else if constexpr (Kind == KIND_BFLOAT16) return as_float(n ? word & 0xffff0000u : word << 16);
  else return Dtype<Kind>::widen(Stored(word >> n * 8 * sizeof(Stored)));
}

// Four bytes of a tensor, from as many values as they hold.
template <int Kind>
DVM_INLINE unsigned pack(const float* values) {
  if constexpr (Kind == KIND_FLOAT32) {
    return __float_as_uint(values[0]);
  } else if constexpr (Kind == KIND_BFLOAT16) {
    return pack_bfloat16(values[0], values[1]);
  } else if constexpr (Kind == KIND_FLOAT16) {
    return pack_float16(values[0], values[1]);
  } else {
    constexpr int BITS = 8 * item_size(Kind);
    unsigned word = 0;
    FOR_EACH(n, 32 / BITS)
      word |= (Dtype<Kind>::narrow(values[n]) & ((1u << BITS) - 1)) << n * BITS;
    return word;
  }
}

// As in eager on CUDA. The first gives all ones, or 32 of them for a dividend that fits in so many
// bits. The second is a device assertion.
DVM_INLINE Int division_by_zero(Int dividend) { return dividend >> 32 ? -1 : 0xffffffffll; }
DVM_INLINE Int index_out_of_bounds() { return __trap(), 0; }

#include "functions.h"

// GELU in float32, with half the instructions of its formulas. Like them, the gates are right to
// about 1e-7, however small they are.
constexpr double LOG2_E = 1.4426950408889634;

DVM_INLINE float normal_cdf(float a) {
  // A minimax fit of log2(normal_cdf(-|a|)), which goes on falling.
  const float tail = quick_exp2(polynomial(fabsf(a), -2.3349291e-06f, 3.3737575e-05f,
                                           -0.00016129269f, -0.00019170632f, 0.0071268687f,
                                           -0.052533615f, -0.45919827f, -1.151106f, -1.0f));
  return a > 0.0f ? 1.0f - tail : tail;
}
DVM_INLINE float v_gelu(float a) { return a * normal_cdf(a); }

DVM_INLINE float v_gelu_slope(float a) {
  const float bell = quick_exp2(a * a * float(-0.5 * LOG2_E));
  return fmaf(a * float(0.5 * SQRT_2_OVER_PI), bell, normal_cdf(a));
}

// (1 + tanh(u)) / 2 is sigmoid(2 u).
DVM_INLINE float tanh_gate(float a) {
  constexpr double SCALE = -2 * LOG2_E * SQRT_2_OVER_PI;
  const float power = a * fmaf(a * a, float(SCALE * GELU_CUBIC), float(SCALE));
  return v_quick_reciprocal(1.0f + quick_exp2(power));
}
DVM_INLINE float v_gelu_tanh(float a) { return a * tanh_gate(a); }

DVM_INLINE float v_gelu_tanh_slope(float a) {
  constexpr double SCALE = 2 * SQRT_2_OVER_PI;
  const float gate = tanh_gate(a);
  const float inner_slope = fmaf(a * a, float(SCALE * 3 * GELU_CUBIC), float(SCALE));
  return fmaf(a * fmaf(-gate, gate, gate), inner_slope, gate);
}

// Divides many numbers by one, with no branch. One correction of a product with the rounded
// reciprocal gives the rounded quotient (Markstein), unless the dividend is under about 2^-100.
struct Divisor {
  float scale, scaled, reciprocal;

  DVM_MEMBER explicit Divisor(float b) {
    const float size = fabsf(b);
    scale = copysignf(size < 0x1p-60f ? 0x1p60f : size > 0x1p60f ? 0x1p-60f : 1.0f, b);
    scaled = b * scale, reciprocal = 1.0f / scaled;
  }

  DVM_MEMBER float divide(float a) const {
    const float guess = a * scale * reciprocal;
    const float better = fmaf(-fmaf(scaled, guess, -a * scale), reciprocal, guess);
    return better == better ? better : guess;
  }
};

// Rounded quotients and roots by Newton's steps, which are right for operands of ordinary size.
// The library branches on each element's size. This notes them all, so that a thread asks once.
struct OrdinaryMath {
  static constexpr unsigned LEAST_SQUARE = 0x0d000000, LARGEST_FLOAT = 0x7f7fffff;
  float least = 1, largest = 1;
  unsigned furthest_square = 0;

  DVM_MEMBER float divide(float a, float b) {
    least = fminf(least, fminf(fabsf(a), fabsf(b)));
    largest = fmaxf(largest, fmaxf(fabsf(a), fabsf(b)));
    const float rough = v_quick_reciprocal(b);
    const float reciprocal = fmaf(rough, fmaf(-b, rough, 1.0f), rough), guess = a * reciprocal;
    return fmaf(reciprocal, fmaf(-b, guess, a), guess);
  }

  DVM_MEMBER float root(float a) {
    furthest_square = max(furthest_square, bits_of(a) - LEAST_SQUARE);
    const float inverse = quick_rsqrt(a), guess = a * inverse;
    return fmaf(fmaf(-guess, guess, a), 0.5f * inverse, guess);
  }

  DVM_MEMBER bool was_right() const {
    return least > 0x1p-60f && largest < 0x1p60f && furthest_square <= LARGEST_FLOAT - LEAST_SQUARE;
  }
};

// Any elementwise op, on one element. Narrow values integers and doubles go through here.
DVM_OUTLINED Int apply_to_words(int opcode, Int first, Int second, Int third) {
  switch (opcode) {
#define X(OPCODE, arity, In, Out, expression, is_long)                                      \
  case OPCODE: {                                                                            \
    const In a = from_word<In>(first), b = from_word<In>(second), c = from_word<In>(third); \
    return to_word(Out(expression));                                                        \
  }
    DVM_OPS(X)
#undef X
  }
  not_in_table();
}

DVM_OUTLINED Int read_word(const char* from, int kind) {
  return with_dtype(kind, [&](auto dtype) {
    return to_word(dtype.widen(*reinterpret_cast<const typename decltype(dtype)::Stored*>(from)));
  });
}

DVM_OUTLINED void write_word(char* to, int kind, Int word) {
  with_stored_dtype(kind, [&](auto dtype) {
    using Row = decltype(dtype);
    *reinterpret_cast<typename Row::Stored*>(to) = Row::narrow(from_word<typename Row::Held>(word));
  });
}
