// The bytecode of one kernel, as both machines read it. _compiler/bytecode.py packs these structs.
// NVRTC compiles this file too, so it uses no standard header.
#pragma once
#include "ops.h"

using Int = long long;

// Divides numbers below 2^31: (high half of n * magic + n) >> shift.
struct Divider {
  unsigned magic, shift;
};

struct Operand {
  Int address;  // in a plan, an offset in elements into the buffer; at launch, a pointer
  int buffer, kind;
  Int split_stride, lane_stride, strides[MAX_AXES];
};

struct alignas(4) Instruction {
  unsigned short opcode, flags, result, a, b, c;
};

// What a kernel works on.
struct Frame {
  int mode;
  int row_rank, rank;  // axes before row_rank are kept, and the rest are reduced
  int tile_lanes, tile_rows, splits;
  int elements, vector;  // for each CUDA thread; 1 on the CPU
  int grain;
  int operand_count;
  Int lanes, sizes[MAX_AXES];

  // Filled in by prepare().
  Int segments;     // tiles along the lane axis
  Int rows, loops;  // points of the kept and of the reduced outer axes
  Int rounds;       // tiles that a loop walks
  Divider by_segments, by_size[MAX_AXES];

  Operand operands[MAX_OPERANDS];
  Int constants[MAX_CONSTANTS];  // a float is in the low half
};

struct Kernel : Frame {
  int registers, narrow_registers, constant_count, instruction_count;
  unsigned long long int_constants;         // a bit for each
  short constant_arguments[MAX_CONSTANTS];  // the argument that sets it at launch, or -1
  Instruction code[MAX_INSTRUCTIONS];
};

#ifdef __CUDACC__
#define DVM_INLINE __device__ __forceinline__
#else
#define DVM_INLINE static inline __attribute__((always_inline))
#endif

DVM_INLINE int kind_of(unsigned reg) { return reg >> KIND_SHIFT; }
DVM_INLINE int number_of(unsigned reg) { return reg & ((1 << KIND_SHIFT) - 1); }

DVM_INLINE int item_size(int kind) {
  return kind == KIND_INT64                              ? 8
         : kind == KIND_FLOAT32 || kind == KIND_INT32    ? 4
         : kind == KIND_BFLOAT16 || kind == KIND_FLOAT16 ? 2
                                                         : 1;
}
