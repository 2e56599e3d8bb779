#include "cuda_queue.h"

#include <algorithm>
#include <cstring>
#include <utility>

constexpr int HOT_LAUNCHES = 8;

template <class Definitions>
void CudaQueue::improve(HotBuild& build, int elements, Definitions definitions) const {
  if (specialize == Py_None || build.function) return;
  // A CUDA graph keeps whichever build it captures, so that is worth waiting for.
  const int waits = is_capturing(stream);
  if (!waits && ++build.requests < HOT_LAUNCHES) return;
  std::vector<unsigned> steps;
  const std::string text = definitions(steps);
  const Object found = own(PyObject_CallFunction(specialize, "isi", elements, text.c_str(), waits));
  build = {HOT_LAUNCHES, PyLong_AsVoidPtr(found.get()), steps};
}

void CudaQueue::launch(const Kernel& kernel, void* interpreter, HotBuild& own_build) const {
  CudaKernel decoded;
  const int words = decode_for_cuda(kernel, decoded);
  improve(own_build, kernel.elements, [&](std::vector<unsigned>& steps) {
    steps.assign(decoded.steps, decoded.steps + words);
    return specialization(decoded, words);
  });
  // An address with another alignment gives other steps.
  const bool fits = own_build.function && std::equal(own_build.steps.begin(), own_build.steps.end(),
                                                     decoded.steps, decoded.steps + words);
  if (fits) decoded.warp_bytes = specialized_warp_bytes(kernel);
  start_kernel(fits ? own_build.function : interpreter, kernel, decoded, 1);
}

void CudaQueue::launch_batch(const std::vector<Kernel>& kernels, void* interpreter,
                             HotBuild& build) const {
  const Kernel& first = kernels[0];
  CudaKernel batch, decoded;
  const int words = decode_for_cuda(first, batch);
  improve(build, first.elements, [&](std::vector<unsigned>& steps) {
    steps.assign(batch.steps, batch.steps + words);
    return specialization(batch, words, true);
  });
  batch.warp_bytes = specialized_warp_bytes(first);

  const int most = MAX_BATCH_ADDRESSES / std::max(first.operand_count, 1);
  int calls = 0;
  for (const Kernel& kernel : kernels) {
    const unsigned* end = decoded.steps + decode_for_cuda(kernel, decoded);
    const unsigned* steps = decoded.steps;
    if (!build.function || !std::equal(build.steps.begin(), build.steps.end(), steps, end) ||
        std::memcmp(kernel.constants, first.constants, sizeof first.constants)) {
      start_kernel(interpreter, kernel, decoded, 1);
      continue;
    }
    for (int n = 0; n < kernel.operand_count; ++n)
      batch.addresses[calls * kernel.operand_count + n] = kernel.operands[n].address;
    if (++calls == most) start_kernel(build.function, first, batch, std::exchange(calls, 0));
  }
  if (calls) start_kernel(build.function, first, batch, calls);
}

void CudaQueue::start_kernel(void* function, const Kernel& kernel, const CudaKernel& decoded,
                             int calls) const {
  start(function, &decoded,
        {count_tiles(kernel, true), kernel.splits, kernel.tile_lanes, kernel.tile_rows,
         shared_bytes(decoded), starts_early, calls});
}

bool CudaQueue::has_stack_machine(HotBuild& machine) const {
  improve(machine, STACK_ELEMENTS, [](auto&) { return "#define DVM_STACK\n"; });
  return machine.function;
}

bool CudaQueue::stack(const Kernel& kernel, const HotBuild& machine) {
  if (!add_to_stack(pending, stacked, kernel)) {
    flush(machine);
    if (!add_to_stack(pending, stacked, kernel)) return false;
  }
  ++stacked;
  return true;
}

void CudaQueue::flush(const HotBuild& machine) {
  if (!stacked) return;
  start(machine.function, &pending,
        {pending.members[stacked - 1].end_block, 1, STACK_THREADS, 1,
         pending.kernel_offset + int(sizeof(CudaKernel)), starts_early});
  stacked = 0;
}

void CudaQueue::start(void* function, const void* parameters, const CudaGrid& grid) const {
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = launch_on_cuda(function, parameters, grid, stream);
  Py_END_ALLOW_THREADS
  if (status) fail(PyExc_RuntimeError, "CUDA error: " + cuda_error_text(status));
}
