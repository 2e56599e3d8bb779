// The op table's functions over the CPU machine's vectors. Included like cpu_vector.h.
#pragma once

// These start as the C library's scalar functions, and link_math() swaps in vector ones. The second
// column is SLEEF's accuracy, or empty where its function does not cover the whole range.
// clang-format off
#define DVM_UNARY_MATH(X)                                                                    \
  X(exp, "u10") X(exp2, "u10") X(expm1, "u10") X(erf, "u10") X(erfc, "u15")                  \
  X(log, "u10") X(log2, "u10") X(log10, "u10") X(log1p, "u10")                               \
  X(sin, "u10") X(cos, "u10") X(tan, "u10") X(asin, "u10") X(acos, "u10") X(atan, "u10")     \
  X(sinh, "") X(cosh, "") X(tanh, "u10") X(asinh, "") X(acosh, "") X(atanh, "u10")
#define DVM_BINARY_MATH(X) X(pow, "u10") X(atan2, "u10")
// clang-format on

#define X(name, accuracy)                                                          \
  template <class V>                                                               \
  V (*v_linked_##name)(V) =                                                        \
      [](V a) { return each_lane([](auto x, auto) { return std::name(x); }, a); }; \
  template <class V>                                                               \
  DVM_INLINE V v_##name(V a) {                                                     \
    return v_linked_##name<V>(a);                                                  \
  }
DVM_UNARY_MATH(X)
#undef X

#define X(name, accuracy)                                                                       \
  template <class V>                                                                            \
  V (*v_linked_##name)(V, V) =                                                                  \
      [](V a, V b) { return each_lane([](auto x, auto y) { return std::name(x, y); }, a, b); }; \
  template <class V>                                                                            \
  DVM_INLINE V v_##name(V a, V b) {                                                             \
    return v_linked_##name<V>(a, b);                                                            \
  }
DVM_BINARY_MATH(X)
#undef X

template <class Function, class... Parts>
void link_function(Function& function, void* library, const char* pattern, Parts... parts) {
  if (!library || !pattern) return;
  char symbol[64];
  snprintf(symbol, sizeof symbol, pattern, parts...);
  if (void* found = dlsym(library, symbol)) function = reinterpret_cast<Function>(found);
}

void link_math(void* libtorch, void* libmvec) {
#define X(name, accuracy)                                                                   \
  link_function(v_linked_##name<Real>, libtorch, "Sleef_%sf%d_%s", #name, WIDTH, accuracy); \
  link_function(v_linked_##name<Doubles>, libtorch, "Sleef_%sd%d_%s", #name, WIDTH / 2, accuracy);
  DVM_UNARY_MATH(X)
  DVM_BINARY_MATH(X)
#undef X
  // These take half the time. They are what Inductor calls.
  link_function(v_linked_sin<Real>, libtorch, "Sleef_sinf%d_u35", WIDTH);
  link_function(v_linked_cos<Real>, libtorch, "Sleef_cosf%d_u35", WIDTH);
  // glibc's are three to five times as fast.
#define X(name) link_function(v_linked_##name<Real>, libmvec, MVEC_NAME, #name);
  X(tanh)
  X(sinh)
  X(cosh)
  X(asinh)
  X(acosh)
#undef X
}

void* linked_function(const std::string& wanted, Type type) {
#define X(name, accuracy)                                                        \
  if (wanted == "v_" #name)                                                      \
    return type == TYPE_FLOAT32 ? reinterpret_cast<void*>(v_linked_##name<Real>) \
                                : reinterpret_cast<void*>(v_linked_##name<Doubles>);
  DVM_UNARY_MATH(X)
  DVM_BINARY_MATH(X)
#undef X
  return nullptr;
}

DVM_INLINE Real v_abs(Real a) { return Real(Bits(a) & 0x7fffffffu); }
DVM_INLINE Doubles v_abs(Doubles a) { return Doubles(Words(a) & INT64_MAX); }

// It rounds once, except on an x86 processor without AVX2.
DVM_INLINE Real v_multiply_add(Real a, Real b, Real c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The commonest functions are our own, so that they need no call. They take e^a as 2^n * e^rest.
// The last place of this sum is worth 1, so its low bits are n plus twice the exponent's bias.
constexpr double EXP_OFFSET = 0x1.8p23 + 254;
DVM_INLINE Real exp_sum(Real a) { return v_multiply_add(a, splat(1.44269504f), splat(EXP_OFFSET)); }

DVM_INLINE Real exp_rest(Real a) {
  const Real n = exp_sum(a) - float(EXP_OFFSET);
  // The first part of log 2 has so few bits that its product is exact.
  return v_multiply_add(n, splat(2.12194440e-4f), v_multiply_add(n, splat(-0.693359375f), a));
}

// (e^a - 1 - a) / a^2, fitted for the least relative error of e^a within log 2 / 2 of zero.
DVM_INLINE Real exp_series(Real a) {
  Real series = v_multiply_add(splat(0.00138144672f), a, splat(0.00836878084f));
  series = v_multiply_add(series, a, splat(0.0416683927f));
  series = v_multiply_add(series, a, splat(0.166665196f));
  return v_multiply_add(series, a, splat(0.49999994f));
}

DVM_INLINE Real v_exp(Real a) {
  // At the lower end the powers below are zero, so masked scores meet no slow subnormal.
  a = a < -176.0f ? -176.0f : a;
  a = a > 89.0f ? 89.0f : a;
  const Real rest = exp_rest(a), one = splat(1.0f);
  const Real power = v_multiply_add(v_multiply_add(exp_series(rest), rest, one), rest, one);
  // 2^n may be out of range where the result is not, so it comes in two halves.
  const Bits biased = Bits(exp_sum(a)), half = biased >> 1;
  return power * Real(half << 23) * Real((biased - half) << 23);
}

DVM_INLINE Real v_expm1(Real a) {
  a = a < -20.0f ? -20.0f : a;
  a = a > 89.0f ? 89.0f : a;
  const Real rest = exp_rest(a), excess = v_multiply_add(exp_series(rest), rest * rest, rest);
  const Real half_scale = Real((Bits(exp_sum(a)) - 128u) << 23);  // 2^n may be out of range
  const Real half = v_multiply_add(half_scale, excess, half_scale - 0.5f);
  return v_abs(a) < 0x1p-25f ? a : half + half;
}

// SLEEF's fmod is undefined for large quotients.
template <class V>
DVM_INLINE V v_fmod(V a, V b) {
  return each_lane([](auto x, auto y) { return std::fmod(x, y); }, a, b);
}

#define X(name, builtin)                                                           \
  DVM_INLINE Real v_##name(Real a) {                                               \
    return each_lane([](float x, float) { return __builtin_##builtin##f(x); }, a); \
  }                                                                                \
  DVM_INLINE Doubles v_##name(Doubles a) {                                         \
    return each_lane([](double x, double) { return __builtin_##builtin(x); }, a);  \
  }
X(sqrt, sqrt)
X(floor, floor)
X(ceil, ceil)
X(trunc, trunc)
X(round, nearbyint)
#undef X

template <class V>
DVM_INLINE V v_copysign(V a, V b) {
  return V(Bits(v_abs(a)) | (Bits(b) ^ Bits(v_abs(b))));
}

// Below 1 this fits erf(a) / a - 1 over a^2, and above it the logarithm of 1 - erf(a).
DVM_INLINE Real v_erf(Real a) {
  const Real size = v_abs(a) > 4.0f ? 4.0f : v_abs(a), square = size * size;
  Real near = v_multiply_add(splat(7.80690316e-05f), square, splat(-0.00079978531f));
  near = v_multiply_add(near, square, splat(0.0051871622f));
  near = v_multiply_add(near, square, splat(-0.0268533472f));
  near = v_multiply_add(near, square, splat(0.112835787f));
  near = v_multiply_add(near, square, splat(-0.37612626f));
  near = v_multiply_add(near, square, splat(0.128379166f));
  Real far = v_multiply_add(splat(0.00018504019f), size, splat(-0.00293461257f));
  far = v_multiply_add(far, size, splat(0.0217862353f));
  far = v_multiply_add(far, size, splat(-0.102999233f));
  far = v_multiply_add(far, size, splat(-0.638267756f));
  far = v_multiply_add(far, size, splat(-1.12701571f));
  far = v_multiply_add(far, size, splat(-0.000359481433f));
  return v_copysign(size < 1.0f ? v_multiply_add(near, size, size) : 1.0f - v_exp(far), a);
}

template <class V>
DVM_INLINE V v_rsqrt(V a) {
  return 1.0f / v_sqrt(a);
}
template <class V>
DVM_INLINE V v_quick_reciprocal(V a) {
  return 1.0f / a;
}

template <class T>
DVM_INLINE T v_maximum(T a, T b) {
  return a != a ? a : a > b ? a : b;
}
template <class T>
DVM_INLINE T v_minimum(T a, T b) {
  return a != a ? a : a < b ? a : b;
}

// Magnitudes are in the order of their bits, with NaN last.
DVM_INLINE Real v_max_abs(Real a, Real b) {
  const Whole left = Whole(v_abs(a)), right = Whole(v_abs(b));
  return Real(left > right ? left : right);
}

// Where two NaNs meet, the result depends on the order that a compiler gave the operands. So
// arithmetic gives only the standard NaN, and a kernel's build can have the interpreter's bits.
DVM_INLINE Int with_standard_nans(Int a) { return a; }
template <class V>
DVM_INLINE V with_standard_nans(V a) {
  return a != a ? NAN : a;
}

template <int Opcode, class V>
DVM_INLINE V result_of(V a) {
#define X(OPCODE) Opcode == OPCODE ||
  return DVM_NAN_KEEPERS(X) false ? a : with_standard_nans(a);
#undef X
}
