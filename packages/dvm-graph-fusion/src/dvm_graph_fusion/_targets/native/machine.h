// What the launcher needs from the verifier and from the CPU machine's builds.
#pragma once
#include <string>
#include <vector>

#include "cuda_steps.h"

// Checks a kernel and fills in its derived fields. Returns what is wrong with it, or "".
// `extents` holds each buffer's length in bytes. A kernel that passes touches no other memory.
std::string prepare(Kernel& kernel, bool for_cuda, const std::vector<Int>& extents);

// Tiles (CPU) or blocks (CUDA) for each part of a split.
Int count_tiles(const Kernel& kernel, bool for_cuda);

// Returns the number of words. Throws std::invalid_argument for code that there are no steps for.
int decode_for_cuda(const Kernel& kernel, CudaKernel& decoded);

// The definitions that make cuda_machine.cu into a build for just these steps. They hold no size.
std::string specialization(const CudaKernel& decoded, int step_count, bool for_batch = false);
int specialized_warp_bytes(const Frame& kernel);
int shared_bytes(const CudaKernel& decoded);

bool can_stack(const Kernel& kernel);
// Returns false if there is no room after the first `count` members.
bool add_to_stack(CudaStack& stack, int count, const Kernel& kernel);

enum Fault { FAULT_NONE, FAULT_DIVISION, FAULT_INDEX, FAULT_LOOKUP, FAULT_MEMORY };

// All that a build of a kernel for the CPU may rely on. It holds no large size, so it serves many
// shapes. cpu/codegen/form.py reads it, and says what is left of the kernel.
struct CpuForm {
  Kernel kernel;
  Int machine;  // its address
  Int width, run, chains;
  Int has_odd_vectors, has_tail, has_short_rounds, has_short_rows, has_long_sums, prefetches,
      outgrows_caches, transposed;
};

// What such a build works on at a time: some rows of neighbouring tiles.
struct CpuBlock {
  Int rows, rows_left, lanes, first_round, end_round;
  Int slots, slot_bytes;     // memory for rows of values
  Int starts[MAX_OPERANDS];  // addresses; for a position, its value
};

struct CpuBuild {
  int (*function)(const Kernel*, const CpuBlock*) = nullptr;  // not 0 if an index is out of range
  int slots = 0;
};

struct CpuMachine {
  const char* name;
  // Finds the vector math functions. `libtorch` and `libmvec` come from dlopen, and may be null.
  void (*link)(void* libtorch, void* libmvec);
  // Interprets the kernel if the build has no function.
  Fault (*run)(const Kernel& kernel, CpuBuild build, Int first_tile, Int end_tile);
  // Returns false for a kernel that is always interpreted.
  bool (*form_of)(const Kernel& kernel, CpuForm& form);
  // For builds to call: a vector math function, or null; and any op, on the first lanes of vectors.
  void* (*linked_function)(const std::string& name, Type type);
  void (*apply_op)(int opcode, int lanes, void* result, const void* a, const void* b,
                   const void* c);
};

extern const CpuMachine portable_machine, avx2_machine, avx512_machine;
