// Queues kernels on a CUDA stream: interpreted, as builds of their own, or several in one launch.
#pragma once
#include "python_objects.h"  // Python's header must come first
#include "devices.h"

// Something that NVRTC makes once it has been wanted often. It changes only under the GIL.
struct HotBuild {
  int requests = 0;
  void* function = nullptr;
  std::vector<unsigned> steps;
};

class CudaQueue {
 public:
  // `specialize` is CudaMachines.specialize, or None.
  CudaQueue(PyObject* specialize, void* stream, bool starts_early)
      : specialize(specialize), stream(stream), starts_early(starts_early) {}

  void launch(const Kernel& kernel, void* interpreter, HotBuild& own_build) const;
  // One kernel, for each of several calls that do not depend on each other.
  void launch_batch(const std::vector<Kernel>& kernels, void* interpreter, HotBuild& build) const;

  // Whether the machine that runs stacks can be used yet.
  bool has_stack_machine(HotBuild& machine) const;
  // A stack's kernels must not depend on each other. flush() ends it.
  // Returns false for a kernel that is too long for any stack.
  bool stack(const Kernel& kernel, const HotBuild& machine);
  void flush(const HotBuild& machine);

 private:
  template <class Definitions>
  void improve(HotBuild& build, int elements, Definitions definitions) const;
  void start_kernel(void* function, const Kernel& kernel, const CudaKernel& decoded,
                    int calls) const;
  void start(void* function, const void* parameters, const CudaGrid& grid) const;

  PyObject* specialize;
  void* stream;
  bool starts_early;
  CudaStack pending;
  int stacked = 0;
};
