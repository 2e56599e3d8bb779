// The dtype table as types. The includer defines as_float(), as_double(), bits_of() and the 16-bit
// conversions.
#pragma once
#include "float8.h"

template <int Kind>
struct Dtype;

#ifdef __CUDACC__
#define DVM_STATIC static DVM_INLINE
#else
#define DVM_STATIC DVM_INLINE
#endif

#define X(NAME, size, StoredType, HeldType, load, store)       \
  template <>                                                  \
  struct Dtype<KIND_##NAME> {                                  \
    using Stored = StoredType;                                 \
    using Held = HeldType;                                     \
    static_assert(sizeof(Stored) == size, #NAME "'s size");    \
    DVM_STATIC Held widen(Stored a) { return Held(load); }     \
    DVM_STATIC Stored narrow(Held a) { return Stored(store); } \
  };
DVM_DTYPES(X)
#undef X

// What a register holds after a store and a load.
template <int Kind>
DVM_INLINE typename Dtype<Kind>::Held wrap(typename Dtype<Kind>::Held a) {
  return Dtype<Kind>::widen(Dtype<Kind>::narrow(a));
}

template <class Function>
DVM_INLINE auto with_dtype(int dtype, Function function) {
  switch (dtype) {
#define X(NAME, ...) \
  case KIND_##NAME: return function(Dtype<KIND_##NAME>{});
    DVM_DTYPES(X)
#undef X
  }
  not_in_table();
}

template <class Function>
DVM_INLINE void with_stored_dtype(int dtype, Function function) {
  switch (dtype) {
#define X(NAME, ...)                                                               \
  case KIND_##NAME:                                                                \
    if constexpr (!is_reading(KIND_##NAME)) return function(Dtype<KIND_##NAME>{}); \
    break;
    DVM_DTYPES(X)
#undef X
  }
  not_in_table();
}

// A value of any register type in eight bytes. A float is in the low half.
template <class T>
DVM_INLINE T from_word(Int word) {
  if constexpr (TypeOf<T>::value == TYPE_FLOAT32) return as_float(unsigned(word));
  else if constexpr (TypeOf<T>::value == TYPE_FLOAT64) return as_double(word);
  else return word;
}

DVM_INLINE Int to_word(float value) { return bits_of(value); }
DVM_INLINE Int to_word(double value) { return bits_of(value); }
DVM_INLINE Int to_word(Int value) { return value; }
