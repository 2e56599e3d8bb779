// What the CUDA machine runs: verified bytecode, decoded ahead into steps that need no branching.
// A step is a word with the handler in its low byte and an argument above; some take more words.
#pragma once
#include "bytecode.h"

constexpr int MAX_STEPS = 512, MAX_BATCH_ADDRESSES = MAX_STEPS / 2;

// Each warp has a block of shared memory. A plane holds 16 bytes for each of its threads, and a
// narrow register 8. Two planes come first that spread a single number over a whole operand.
constexpr int PLANE = 32 * 16, NARROW_PLANE = 32 * 8, SPREAD_PLANES = 2;
constexpr unsigned IS_SPREAD = 1 << 23;

// What a step can do. Ops that are rare, narrow or on eight-byte words share a handler for each
// sort.
// clang-format off
enum Handler {
#define X(NAME, ...) APPLY_##NAME,
  DVM_COMMON_OPS(X)
#undef X
#define X(NAME, FROM, expression) NAME##_FROM_##FROM,
  DVM_DIRECT_OPS(X)
#undef X
#define X(NAME) FETCH_##NAME, STORE_##NAME,
  DVM_FLOAT_DTYPES(X)
#undef X
#define X(NAME, ...) FETCH_##NAME,
  DVM_READINGS(X)
#undef X
#define X(FOLD, FINISH, ...) DO_##FOLD, DO_##FINISH,
  DVM_REDUCTIONS(X)
#undef X
  FETCH_NARROW,
  FETCH_CONSTANT,
  LOOP,
  END,
  SQUARE,
  ACROSS,
  FOLD_PRODUCTS,
  DIVIDE_BY_SINGLE,
  SPREAD,
  PUT,
  WAIT,
  STOP,
  RARE_OP,
  NARROW_OP,
  WORD_OP,
  NARROW_LOAD,
  NARROW_STORE,
  WORD_STORE,
  POSITION_LOAD,
  STRIDED_LOAD,
  INDEXED_LOAD,
  INDEXED_STORE,
  // Aligned runs of 4 or 8 elements, by bytes to a run.
  LOAD_1_BY_4,
  LOAD_1_BY_8,
  LOAD_2_BY_4,
  LOAD_2_BY_8,
  LOAD_4_BY_4,
  LOAD_4_BY_8,
  HANDLER_COUNT,
};
// clang-format on
static_assert(HANDLER_COUNT <= 256, "a handler's number must fit a step's low byte");

DVM_INLINE constexpr int words_in(unsigned step) {
  const int handler = step & 255;
  if (handler == NARROW_OP || handler == WORD_OP || handler == RARE_OP) return 3;
  if (handler == FOLD_PRODUCTS) return 2;
#define X(NAME, arity, ...) \
  if (handler == APPLY_##NAME) return arity > 2 ? 2 : 1;
  DVM_COMMON_OPS(X)
#undef X
#define X(FOLD, FINISH, T, ...) \
  if (handler == DO_##FOLD) return TypeOf<T>::value == TYPE_FLOAT32 ? 1 : 2;
  DVM_REDUCTIONS(X)
#undef X
  return 1;
}

// In the argument of a load or store, above the operand's number.
constexpr unsigned OPERAND_MASK = 31, IS_REUSED = 32, IS_ONCE = 32, IN_RUNS = 64, PLACE_SHIFT = 7;
static_assert(MAX_OPERANDS <= OPERAND_MASK + 1, "an operand's number must fit its bits");

struct CudaKernel : Frame {
  int warp_bytes, narrow_offset;
  union {
    unsigned steps[MAX_STEPS];
    // A build for a batch has its steps built in. These are the operands of each call in turn.
    Int addresses[MAX_BATCH_ADDRESSES];
  };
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
