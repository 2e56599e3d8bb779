// The bytecode of one kernel, as both machines read it. _compiler/header.py writes tables.h.
// NVRTC compiles this file too, so it uses no standard header.
#pragma once
#include "tables.h"

#ifdef __CUDACC__
#define DVM_INLINE __device__ __forceinline__
#else
#define DVM_INLINE static inline __attribute__((always_inline))
#endif

DVM_INLINE Kind kind_of(unsigned reg) { return Kind(reg >> KIND_SHIFT); }
DVM_INLINE int number_of(unsigned reg) { return reg & ((1 << KIND_SHIFT) - 1); }

// Ends a switch over a table. The verifier has refused every value that is not in the table.
[[noreturn]] DVM_INLINE void not_in_table() { __builtin_unreachable(); }

template <class T>
struct TypeOf;
#define X(NAME, T)                             \
  template <>                                  \
  struct TypeOf<T> {                           \
    static constexpr Type value = TYPE_##NAME; \
  };
DVM_TYPES(X)
#undef X

DVM_INLINE constexpr bool is_dtype(int kind) {
#define X(NAME, ...) kind == KIND_##NAME ||
  return DVM_DTYPES(X)
  false;
#undef X
}

DVM_INLINE constexpr bool is_reading(int kind) {
#define X(NAME, ...) kind == KIND_##NAME ||
  return DVM_READINGS(X) false;
#undef X
}

DVM_INLINE constexpr int item_size(int dtype) {
  switch (dtype) {
#define X(NAME, size, ...) \
  case KIND_##NAME: return size;
    DVM_DTYPES(X)
#undef X
  }
  not_in_table();
}

// The type of the register that holds an operand.
DVM_INLINE constexpr Type type_of(int kind) {
  switch (kind) {
    case KIND_POSITION: return TYPE_FLOAT32;
#define X(NAME, size, Stored, Held, ...) \
  case KIND_##NAME: return TypeOf<Held>::value;
      DVM_DTYPES(X)
#undef X
  }
  not_in_table();
}

// The dtype of a register that an op has written.
DVM_INLINE constexpr Kind kind_for(Type type) {
  switch (type) {
#define X(NAME, T) \
  case TYPE_##NAME: return KIND_##NAME;
    DVM_TYPES(X)
#undef X
  }
  not_in_table();
}
