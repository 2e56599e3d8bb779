// The SIMD vector of one build of the CPU machine, and its conversions.
// Included inside an anonymous namespace, so that builds for different processors share no code.
#pragma once

#if defined(__AVX512F__)
constexpr int WIDTH = 16;
constexpr const char* MVEC_NAME = "_ZGVeN16v_%sf";
#elif defined(__AVX2__)
constexpr int WIDTH = 8;
constexpr const char* MVEC_NAME = "_ZGVdN8v_%sf";
#elif defined(__aarch64__)
constexpr int WIDTH = 4;
constexpr const char* MVEC_NAME = nullptr;
#else
constexpr int WIDTH = 4;
constexpr const char* MVEC_NAME = "_ZGVbN4v_%sf";
#endif

typedef float Real __attribute__((vector_size(4 * WIDTH)));
typedef int Whole __attribute__((vector_size(4 * WIDTH)));
typedef unsigned Bits __attribute__((vector_size(4 * WIDTH)));
typedef double Doubles __attribute__((vector_size(4 * WIDTH)));  // half as many
typedef Int Words __attribute__((vector_size(4 * WIDTH)));

template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;

template <class To, class From>
DVM_INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

DVM_INLINE float as_float(unsigned bits) { return bit_cast<float>(bits); }
DVM_INLINE double as_double(Int bits) { return bit_cast<double>(bits); }
DVM_INLINE unsigned bits_of(float value) { return bit_cast<unsigned>(value); }
DVM_INLINE Int bits_of(double value) { return bit_cast<Int>(value); }
DVM_INLINE Real splat(float value) { return value - Real{}; }
DVM_INLINE void put(float* to, Real value) { __builtin_memcpy(to, &value, sizeof value); }
DVM_INLINE void put(double* to, Doubles value) { __builtin_memcpy(to, &value, sizeof value); }

DVM_INLINE Doubles get(const double* from) {
  Doubles value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

DVM_INLINE Real get(const float* from) {
  Real value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
using Vector = decltype(get(static_cast<const T*>(nullptr)));

DVM_INLINE Whole lane_numbers() {
  static constexpr int NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Whole numbers;
  __builtin_memcpy(&numbers, NUMBERS, sizeof numbers);
  return numbers;
}

template <class V, class Function>
DVM_INLINE V each_lane(Function function, V a, V b = V{}) {
  constexpr int COUNT = sizeof(V) / sizeof(Lane<V>);
  Lane<V> left[COUNT], right[COUNT];
  put(left, a);
  put(right, b);
  for (int lane = 0; lane < COUNT; ++lane) left[lane] = function(left[lane], right[lane]);
  return get(left);
}

// To nearest even; the result is in the high half.
template <class Float, class Unsigned>
DVM_INLINE Unsigned bfloat16_bits(Float value) {
  const Unsigned bits = bit_cast<Unsigned>(value);
  return (value != value ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u;
}

DVM_INLINE float from_bfloat16(unsigned short bits) { return as_float(unsigned(bits) << 16); }
DVM_INLINE unsigned short to_bfloat16(float value) {
  return bfloat16_bits<float, unsigned>(value) >> 16;
}

DVM_INLINE float from_float16(unsigned short half) {
  const unsigned magnitude = unsigned(half & 0x7fff) << 13, sign = unsigned(half & 0x8000) << 16;
  const unsigned exponent = half & 0x7c00;
  // Both conversions treat a NaN as the processor's own do: it keeps its payload and is made quiet.
  if (exponent == 0x7c00)
    return as_float(sign | magnitude | (half & 0x3ff ? 0x7fc00000u : 0x7f800000u));
  // No float32 on the way is subnormal, as the processor may have been told to flush those.
  if (!exponent) return as_float(sign | bit_cast<unsigned>(float(half & 0x3ff) * 0x1p-24f));
  return as_float(sign | (magnitude + (112u << 23)));
}

DVM_INLINE unsigned short to_float16(float value) {
  const unsigned bits = bit_cast<unsigned>(value), magnitude = bits & 0x7fffffffu;
  const unsigned sign = bits >> 16 & 0x8000u;
  if (magnitude > 0x7f800000u) return sign | 0x7e00u | (magnitude >> 13 & 0x3ffu);
  if (magnitude >= 0x47800000u) return sign | 0x7c00u;
  // Adding one half lines a subnormal result up with the low bits, and rounds it.
  if (magnitude < 0x38800000u)
    return sign | (bit_cast<unsigned>(as_float(magnitude) + 0.5f) & 0x7ffu);
  return sign | (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
}

DVM_INLINE Real get_float16(const unsigned short* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
  return Real{from_float16(from[0]), from_float16(from[1]), from_float16(from[2]),
              from_float16(from[3])};
#endif
}

DVM_INLINE void put_float16(unsigned short* to, Real value) {
#if defined(__AVX512F__)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(value, 0));
#elif defined(__AVX2__)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, 0));
#elif defined(__aarch64__)
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(value)));
#else
  for (int lane = 0; lane < WIDTH; ++lane) to[lane] = to_float16(value[lane]);
#endif
}

// Out of range, C++ leaves these undefined, and eager gives what the processor does. On Arm that is
// the nearest integer, or zero for NaN; on x86 it is the least integer.
#if defined(__aarch64__)
template <class To, class T>
DVM_INLINE Int saturated(T a) {
  constexpr To LEAST = std::numeric_limits<To>::min();
  return std::abs(a) < -T(LEAST) ? To(a) : a > 0 ? ~LEAST : a < 0 ? LEAST : 0;
}
// Macros, as codegen/ would take functions for overloads of those below.
#define v_to_int32 saturated<int>
#define v_to_int64 saturated<Int>
#else
template <class T>
DVM_INLINE Int v_to_int32(T a) {
  return std::abs(a) < T(0x1p31) ? int(a) : INT32_MIN;
}
template <class T>
DVM_INLINE Int v_to_int64(T a) {
  return std::abs(a) < T(0x1p63) ? Int(a) : INT64_MIN;
}
#endif

#define DVM_OUTLINED DVM_INLINE
#include "dtypes.h"

template <int Kind>
DVM_INLINE Real v_round(Real a) {
  if constexpr (Kind == KIND_BFLOAT16) return Real(bfloat16_bits<Real, Bits>(a));
  if constexpr (Kind == KIND_FLOAT16) {
    unsigned short halves[WIDTH];
    put_float16(halves, a);
    return get_float16(halves);
  }
  return each_lane([](float x, float) { return wrap<Kind>(x); }, a);
}

constexpr std::make_integer_sequence<int, WIDTH> LANES;

// Joins all lanes, the farthest apart first, and gives every lane the result.
template <int Distance, class Combine, int... N>
DVM_INLINE Real across_lanes(Real a, Combine combine, std::integer_sequence<int, N...>) {
  a = combine(a, Real{a[N ^ Distance]...});
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(a, combine, LANES);
  return splat(a[0]);
}

// Transposes WIDTH vectors: each round interleaves the first half of them with the second.
template <int... N>
DVM_INLINE void transpose(Real (&rows)[WIDTH], std::integer_sequence<int, N...>) {
#pragma GCC unroll 4
  for (int round = 1; round < WIDTH; round *= 2) {
    Real mixed[WIDTH];
#pragma GCC unroll 8
    for (int row = 0; row < WIDTH / 2; ++row) {
      const Real a = rows[row], b = rows[row + WIDTH / 2];
#ifdef __clang__
      mixed[2 * row] = __builtin_shufflevector(a, b, (N / 2 + N % 2 * WIDTH)...);
      mixed[2 * row + 1] = __builtin_shufflevector(a, b, ((N + WIDTH) / 2 + N % 2 * WIDTH)...);
#else
      mixed[2 * row] = __builtin_shuffle(a, b, Bits{(N / 2 + N % 2 * WIDTH)...});
      mixed[2 * row + 1] = __builtin_shuffle(a, b, Bits{((N + WIDTH) / 2 + N % 2 * WIDTH)...});
#endif
    }
#pragma GCC unroll 16
    for (int row = 0; row < WIDTH; ++row) rows[row] = mixed[row];
  }
}
