#include "cuda_queue.h"

#include <algorithm>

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
  start(fits ? own_build.function : interpreter, &decoded,
        {count_tiles(kernel, true), kernel.splits, kernel.tile_lanes, kernel.tile_rows,
         shared_bytes(decoded), starts_early});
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
