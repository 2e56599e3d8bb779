// The v_ functions of the op table that both machines share. V is a float or a double, or a SIMD
// vector of them. The includer defines the library functions over it, Lane<V> for its element,
// division_by_zero() and index_out_of_bounds().
#pragma once

template <class V>
DVM_INLINE V v_sigmoid(V a) {
  return v_quick_reciprocal(1.0f + v_exp(-a));
}
template <class V>
DVM_INLINE V v_silu(V a) {
  return a * v_sigmoid(a);
}

template <class V>
DVM_INLINE V v_silu_slope(V a) {
  const V sigmoid = v_sigmoid(a);
  return sigmoid * (1.0f + a * (1.0f - sigmoid));
}

constexpr double SQRT_HALF = 0.70710678118654752;
constexpr double SQRT_2_OVER_PI = 0.79788456080286536;
constexpr double GELU_CUBIC = 0.044715;

template <class V>
DVM_INLINE V normal_cdf(V a) {
  return 0.5f * (1.0f + v_erf(a * Lane<V>(SQRT_HALF)));
}
template <class V>
DVM_INLINE V v_gelu(V a) {
  return a * normal_cdf(a);
}

template <class V>
DVM_INLINE V v_gelu_slope(V a) {
  return normal_cdf(a) + a * (v_exp(-0.5f * a * a) * (0.5f * Lane<V>(SQRT_2_OVER_PI)));
}

template <class V>
DVM_INLINE V gelu_inner(V a) {
  return v_tanh(Lane<V>(SQRT_2_OVER_PI) * (a + Lane<V>(GELU_CUBIC) * (a * a * a)));
}
template <class V>
DVM_INLINE V v_gelu_tanh(V a) {
  return 0.5f * a * (1.0f + gelu_inner(a));
}

template <class V>
DVM_INLINE V v_gelu_tanh_slope(V a) {
  const V inner = gelu_inner(a);
  const V inner_slope = Lane<V>(SQRT_2_OVER_PI) * (1.0f + 3.0f * Lane<V>(GELU_CUBIC) * (a * a));
  return 0.5f * (1.0f + inner) + 0.5f * a * (1.0f - inner * inner) * inner_slope;
}

template <class V>
DVM_INLINE V v_corrected_squares(V squares, V excess, float cancelled) {
  excess = excess > 0x1p127f ? 0x1p127f : excess;
  return squares - excess <= excess * cancelled ? 0.0f : squares - excess;
}

template <class V>
DVM_INLINE V v_trunc_div(V a, V b) {
  return v_trunc(a / b);
}

// Python's % and //. Going through fmod keeps them right where a / b rounds up to a whole number.
template <class V>
DVM_INLINE V v_remainder(V a, V b) {
  const V rest = v_fmod(a, b);
  return (rest != 0.0f) & ((b < 0.0f) != (rest < 0.0f)) ? rest + b : rest;
}

template <class V>
DVM_INLINE V v_floor_div(V a, V b) {
  const V rest = v_fmod(a, b), plain = a / b;
  V quotient = (a - rest) / b;
  quotient = (rest != 0.0f) & ((b < 0.0f) != (rest < 0.0f)) ? quotient - 1.0f : quotient;
  V whole = v_floor(quotient);
  whole = quotient - whole > 0.5f ? whole + 1.0f : whole;
  return b == 0.0f ? plain : quotient == 0.0f ? plain * 0.0f : whole;
}

DVM_INLINE Int wrapping_mul(Int a, Int b) { return Int((unsigned long long)a * b); }

DVM_INLINE Int v_trunc_div(Int a, Int b) {
  if (b == 0) return division_by_zero(a);
  return b == -1 ? wrapping_mul(a, b) : a / b;  // the least integer over -1 would trap
}

DVM_INLINE Int v_floor_div(Int a, Int b) {
  const Int quotient = v_trunc_div(a, b);
  return quotient - (wrapping_mul(quotient, b) != a && (a < 0) != (b < 0));
}

DVM_INLINE Int v_remainder(Int a, Int b) {
  if (b == 0) return division_by_zero(a);
  return a - wrapping_mul(v_floor_div(a, b), b);
}

DVM_INLINE Int v_fmod(Int a, Int b) {
  if (b == 0) return division_by_zero(a);
  return a - wrapping_mul(v_trunc_div(a, b), b);
}

DVM_INLINE Int v_pow(Int a, Int b) {
  if (b < 0) return a == 1 ? 1 : a == -1 ? (b & 1 ? -1 : 1) : 0;
  Int power = 1;
  for (; b; b >>= 1, a = wrapping_mul(a, a))
    if (b & 1) power = wrapping_mul(power, a);
  return power;
}

DVM_INLINE Int v_checked_index(Int index, Int size) {
  return index < 0 || index >= size ? index_out_of_bounds() : index;
}
