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

struct CpuMachine {
  const char* name;
  // Finds the vector math functions. `libtorch` and `libmvec` come from dlopen, and may be null.
  void (*link)(void* libtorch, void* libmvec);
  Fault (*run)(const Kernel& kernel, Int first_tile, Int end_tile);
};

extern const CpuMachine portable_machine, avx2_machine, avx512_machine;
