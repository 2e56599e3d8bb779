// The floats of one byte. The includer defines as_float(), bits_of() and DVM_OUTLINED.
#pragma once

// Of a finite magnitude.
template <int Fraction, int Bias>
DVM_INLINE unsigned widened_bits(unsigned magnitude) {
  constexpr float SMALLEST = 1.0f / (1 << (Bias + Fraction - 1));
  if (magnitude < 1u << Fraction) return bits_of(float(int(magnitude)) * SMALLEST);
  return (magnitude << (23 - Fraction)) + ((127u - Bias) << 23);
}

// To nearest even. A magnitude that is too large gives `overflow`, and NaN has all bits set.
template <int Fraction, int Bias>
DVM_INLINE unsigned char narrowed(float value, unsigned overflow) {
  constexpr int DROPPED = 23 - Fraction;
  // The last place of this number is worth the smallest subnormal, so adding to it rounds to those.
  constexpr unsigned ALIGNING = (127u + 24 - Bias - Fraction) << 23;
  const unsigned bits = bits_of(value), magnitude = bits & 0x7fffffffu;
  const unsigned half = (1u << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1u);
  const unsigned normal = (magnitude - ((127u - Bias) << 23) + half) >> DROPPED;
  const unsigned subnormal = bits_of(as_float(magnitude) + as_float(ALIGNING)) - ALIGNING;
  const unsigned rounded = magnitude < (128u - Bias) << 23 ? subnormal : normal;
  const unsigned limited = rounded < overflow ? rounded : overflow;
  return (bits >> 24 & 0x80u) | (magnitude > 0x7f800000u ? 0x7fu : limited);
}

DVM_OUTLINED unsigned char to_e4m3(float value) { return narrowed<3, 7>(value, 0x7f); }
DVM_OUTLINED unsigned char to_e5m2(float value) { return narrowed<2, 15>(value, 0x7c); }

DVM_OUTLINED float from_e4m3(unsigned byte) {
  const unsigned magnitude = byte & 0x7fu, sign = (byte & 0x80u) << 24;
  return as_float(sign | (magnitude == 0x7f ? 0x7ff00000u : widened_bits<3, 7>(magnitude)));
}

DVM_OUTLINED float from_e5m2(unsigned byte) {
  const unsigned magnitude = byte & 0x7fu, sign = (byte & 0x80u) << 24;
  const unsigned special = 0x7f800000u | magnitude << 21;
  return as_float(sign | (magnitude >= 0x7c ? special : widened_bits<2, 15>(magnitude)));
}
