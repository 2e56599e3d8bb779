// The v_ functions of the op table that both machines share. The includer defines Real (a float or
// a SIMD vector), the library functions over it, division_by_zero() and index_out_of_bounds().
#pragma once

DVM_INLINE Real v_sigmoid(Real a) { return v_quick_reciprocal(1.0f + v_exp(-a)); }
DVM_INLINE Real v_silu(Real a) { return a * v_sigmoid(a); }

DVM_INLINE Real v_silu_slope(Real a) {
  const Real sigmoid = v_sigmoid(a);
  return sigmoid * (1.0f + a * (1.0f - sigmoid));
}

constexpr float SQRT_HALF = 0.70710678118654752f;
constexpr float SQRT_2_OVER_PI = 0.79788456080286536f;
constexpr float GELU_CUBIC = 0.044715f;

DVM_INLINE Real normal_cdf(Real a) { return 0.5f * (1.0f + v_erf(a * SQRT_HALF)); }
DVM_INLINE Real v_gelu(Real a) { return a * normal_cdf(a); }

DVM_INLINE Real v_gelu_slope(Real a) {
  return normal_cdf(a) + a * (v_exp(-0.5f * a * a) * (0.5f * SQRT_2_OVER_PI));
}

DVM_INLINE Real gelu_inner(Real a) {
  return v_tanh(SQRT_2_OVER_PI * (a + GELU_CUBIC * (a * a * a)));
}
DVM_INLINE Real v_gelu_tanh(Real a) { return 0.5f * a * (1.0f + gelu_inner(a)); }

DVM_INLINE Real v_gelu_tanh_slope(Real a) {
  const Real inner = gelu_inner(a);
  const Real inner_slope = SQRT_2_OVER_PI * (1.0f + 3.0f * GELU_CUBIC * (a * a));
  return 0.5f * (1.0f + inner) + 0.5f * a * (1.0f - inner * inner) * inner_slope;
}

DVM_INLINE Real v_corrected_squares(Real squares, Real excess, float cancelled) {
  excess = excess > 0x1p127f ? 0x1p127f : excess;
  return squares - excess <= excess * cancelled ? 0.0f : squares - excess;
}

DVM_INLINE Real v_trunc_div(Real a, Real b) { return v_trunc(a / b); }

// Python's % and //. Going through fmod keeps them right where a / b rounds up to a whole number.
DVM_INLINE Real v_remainder(Real a, Real b) {
  const Real rest = v_fmod(a, b);
  return (rest != 0.0f) & ((b < 0.0f) != (rest < 0.0f)) ? rest + b : rest;
}

DVM_INLINE Real v_floor_div(Real a, Real b) {
  const Real rest = v_fmod(a, b), plain = a / b;
  Real quotient = (a - rest) / b;
  quotient = (rest != 0.0f) & ((b < 0.0f) != (rest < 0.0f)) ? quotient - 1.0f : quotient;
  Real whole = v_floor(quotient);
  whole = quotient - whole > 0.5f ? whole + 1.0f : whole;
  return b == 0.0f ? plain : quotient == 0.0f ? plain * 0.0f : whole;
}

DVM_INLINE Int wrapping_mul(Int a, Int b) { return Int((unsigned long long)a * b); }

DVM_INLINE Int v_trunc_div(Int a, Int b) {
  if (b == 0) return division_by_zero();
  return b == -1 ? wrapping_mul(a, b) : a / b;  // the least integer over -1 would trap
}

DVM_INLINE Int v_floor_div(Int a, Int b) {
  const Int quotient = v_trunc_div(a, b);
  return quotient - (wrapping_mul(quotient, b) != a && (a < 0) != (b < 0));
}

DVM_INLINE Int v_remainder(Int a, Int b) { return a - wrapping_mul(v_floor_div(a, b), b); }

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
