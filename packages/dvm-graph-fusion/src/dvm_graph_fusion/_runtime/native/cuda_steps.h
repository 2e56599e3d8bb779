// What the CUDA machine runs: verified bytecode, decoded ahead into steps that need no branching.
// A step is a word with the handler in its low byte and an argument above; some take more words.
#pragma once
#include "bytecode.h"

constexpr int MAX_STEPS = 512;

// Each warp has a block of shared memory. A plane holds 16 bytes for each of its threads, and a
// narrow register 8. Two planes come first that spread a single number over a whole operand.
constexpr int PLANE = 32 * 16, NARROW_PLANE = 32 * 8, SPREAD_PLANES = 2;
constexpr unsigned IS_SPREAD = 1 << 23;

// Handlers beyond the opcodes. Each group is in the order of Source or of item size.
enum Source { FROM_BFLOAT16, FROM_FLOAT16, FROM_NARROW, FROM_CONSTANT, FROM_FLOAT32, FROM_BOOL };
enum Handler {
  FETCH = OPCODE_COUNT,
#define X(NAME, expression) DIRECT_##NAME, DIRECT_##NAME##_LAST = DIRECT_##NAME + FROM_CONSTANT,
  FETCH_LAST = FETCH + FROM_BOOL,
  DVM_DIRECT_OPS(X)
#undef X
      SQUARE,
  SPREAD,
  PUT,
  WAIT,
  STOP,
  RARE_OP,
  NARROW_OP,
  INT_OP,
  NARROW_LOAD,
  NARROW_STORE,
  INT_STORE,
  POSITION_LOAD,
  STRIDED_LOAD,
  // Aligned runs of 4 or 8 elements, by bytes to a run.
  LOAD_1_BY_4,
  LOAD_1_BY_8,
  LOAD_2_BY_4,
  LOAD_2_BY_8,
  LOAD_4_BY_4,
  LOAD_4_BY_8,
  STORE_BFLOAT16,
  STORE_FLOAT16,
  STORE_FLOAT32,
  STORE_BOOL,
};

// These share one handler, which calls a function for each element. Compounds are never decoded.
DVM_INLINE constexpr bool is_rare(int op) {
  return op == OP_POW_F || op == OP_FLOOR_DIV_F || op == OP_TRUNC_DIV_F || op == OP_REMAINDER_F ||
         op == OP_SIN_F || op == OP_COS_F || op == OP_EXPM1_F || op == OP_LOG1P_F ||
         op == OP_MUL_ADD_F || op == OP_MUL_MUL_F || op == OP_SUB_MUL_F;
}

DVM_INLINE constexpr int words_in(unsigned step) {
  const int handler = step & 255;
  if (handler == NARROW_OP || handler == INT_OP) return 3;
  const bool folds_ints = handler >= OP_FOLD_SUM_I && handler <= OP_FOLD_AMIN_I;
  return 1 + (handler == RARE_OP || handler == OP_WHERE_F || folds_ints);
}

// In the argument of a load or store, above the operand's number.
constexpr unsigned OPERAND_MASK = 31, IS_REUSED = 32, IS_ONCE = 32, IN_RUNS = 64, PLACE_SHIFT = 7;

struct CudaKernel : Frame {
  int warp_bytes, narrow_offset;
  unsigned steps[MAX_STEPS];
};

// Independent kernels that share a launch. Most of a CudaKernel is zeros, so a stack lists only the
// other words of each, and every block rebuilds its own kernel in shared memory.
constexpr int STACK_ELEMENTS = 4, STACK_THREADS = 128, MAX_STACKED = 16, MAX_STACK_WORDS = 648;

struct CudaStack {
  struct Member {
    int end_block, end_word;
  } members[MAX_STACKED];
  int kernel_offset;  // in shared memory, beyond every member's planes
  unsigned short places[MAX_STACK_WORDS];
  unsigned words[MAX_STACK_WORDS];
};

static_assert(sizeof(CudaKernel) <= 4096 && sizeof(CudaStack) <= 4096,
              "a CUDA kernel's parameters are limited to 4 KiB");
