// The dtype table as types. The includer defines as_float() and the conversions that rows name.
#pragma once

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

// A value of any register type in eight bytes. A float is in the low half.
template <class T>
DVM_INLINE T from_word(Int word) {
  if constexpr (TypeOf<T>::value == TYPE_FLOAT32) return as_float(unsigned(word));
  else return word;
}
