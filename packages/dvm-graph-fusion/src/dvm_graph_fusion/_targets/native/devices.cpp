#include "devices.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <stdexcept>

namespace {

using Handle = const TensorHandle*;

struct {
  int (*get_data_ptr)(Handle, void**);
  int (*get_dim)(Handle, int64_t*);
  int (*get_sizes)(Handle, int64_t**);
  int (*get_strides)(Handle, int64_t**);
  int (*get_dtype)(Handle, int32_t*);
  int (*get_device_type)(Handle, int32_t*);
  int (*get_device_index)(Handle, int32_t*);
  size_t (*dtype_element_size)(int32_t);
  int (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  void *library, *libmvec;
} torch;

// As cuda.h has them.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6;

struct LaunchConfiguration {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct {
  int (*launch_kernel)(const LaunchConfiguration*, void*, void**, void**);
  int (*get_context)(void**);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*capture_status)(void*, int*);
  int (*error_text)(int, const char**);
} cuda;

const CpuMachine* cpu_machine = &portable_machine;

void* open_library(const char* path) {
  void* library = dlopen(path, RTLD_LAZY);
  return library ? library : throw std::runtime_error(dlerror());
}

template <class Function>
void find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function) throw std::runtime_error(name);
}

struct Layout {
  int64_t rank = 0, *sizes = nullptr, *strides = nullptr;
  int32_t dtype = 0;

  explicit Layout(Handle tensor) {
    if (torch.get_dim(tensor, &rank) || torch.get_sizes(tensor, &sizes) ||
        torch.get_strides(tensor, &strides) || torch.get_dtype(tensor, &dtype))
      throw std::runtime_error("a tensor has no sizes or strides");
  }
};

}  // namespace

void link_torch(const char* libtorch_cpu_path) {
  void* library = torch.library = open_library(libtorch_cpu_path);
  torch.libmvec = dlopen("libmvec.so.1", RTLD_LAZY);
  find(library, "aoti_torch_get_data_ptr", torch.get_data_ptr);
  find(library, "aoti_torch_get_dim", torch.get_dim);
  find(library, "aoti_torch_get_sizes", torch.get_sizes);
  find(library, "aoti_torch_get_strides", torch.get_strides);
  find(library, "aoti_torch_get_dtype", torch.get_dtype);
  find(library, "aoti_torch_get_device_type", torch.get_device_type);
  find(library, "aoti_torch_get_device_index", torch.get_device_index);
  find(library, "aoti_torch_dtype_element_size", torch.dtype_element_size);
  find(library, "torch_parallel_for", torch.parallel_for);
}

void link_cuda() {
  if (cuda.error_text) return;
  void* library = open_library("libcuda.so.1");
  find(library, "cuLaunchKernelEx", cuda.launch_kernel);
  find(library, "cuCtxGetCurrent", cuda.get_context);
  find(library, "cuCtxPushCurrent_v2", cuda.push_context);
  find(library, "cuCtxPopCurrent_v2", cuda.pop_context);
  find(library, "cuStreamIsCapturing", cuda.capture_status);
  find(library, "cuGetErrorString", cuda.error_text);
}

char* TensorHandle::data() const {
  void* pointer = nullptr;
  return torch.get_data_ptr(this, &pointer) ? nullptr : static_cast<char*>(pointer);
}

void TensorHandle::append_layout(std::vector<Int>& key) const {
  const Layout layout(this);
  int32_t device_type = 0, device_index = 0;
  torch.get_device_type(this, &device_type);
  torch.get_device_index(this, &device_index);
  key.insert(key.end(), {layout.rank, layout.dtype, device_type, device_index});
  key.insert(key.end(), layout.sizes, layout.sizes + layout.rank);
  key.insert(key.end(), layout.strides, layout.strides + layout.rank);
}

Int TensorHandle::extent() const {
  const Layout layout(this);
  Int last = 0;
  for (int dim = 0; dim < layout.rank; ++dim) {
    if (layout.sizes[dim] == 0) return 0;
    last += (layout.sizes[dim] - 1) * layout.strides[dim];
  }
  return (last + 1) * torch.dtype_element_size(layout.dtype);
}

bool a_write_overlaps(std::vector<Span>& spans) {
  std::sort(spans.begin(), spans.end(), [](Span a, Span b) { return a.start < b.start; });
  Int end_of_any = 0, end_of_written = 0;
  for (const Span& span : spans) {
    if (span.start < (span.is_written ? end_of_any : end_of_written)) return true;
    end_of_any = std::max(end_of_any, span.end);
    if (span.is_written) end_of_written = std::max(end_of_written, span.end);
  }
  return false;
}

void prefer_huge_pages(char* memory, Int bytes) {
  constexpr uintptr_t HUGE_PAGE = 2 << 20;
  // Smaller blocks are recycled by malloc, so their pages are usually there already.
  if (bytes < Int(8 * HUGE_PAGE)) return;
  const uintptr_t first = (uintptr_t(memory) + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  const uintptr_t end = (uintptr_t(memory) + bytes) / HUGE_PAGE * HUGE_PAGE;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

bool select_cpu_machine(const std::string& name) {
  const CpuMachine* chosen = name == portable_machine.name ? &portable_machine : nullptr;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (has_avx2 && name == avx2_machine.name) chosen = &avx2_machine;
  if (has_avx512 && name == avx512_machine.name) chosen = &avx512_machine;
#endif
  if (!chosen) return false;
  chosen->link(torch.library, torch.libmvec);
  cpu_machine = chosen;
  return true;
}

const CpuMachine& selected_cpu_machine() { return *cpu_machine; }

Fault run_on_cpu(const CpuMachine& machine, const Kernel& kernel, CpuBuild build) {
  const Int tiles = count_tiles(kernel, false) * kernel.splits;
  if (tiles < 2 * Int(kernel.grain)) return machine.run(kernel, build, 0, tiles);
  struct Job {
    const CpuMachine& machine;
    const Kernel& kernel;
    CpuBuild build;
    std::atomic<Fault> fault{FAULT_NONE};
  } job{machine, kernel, build};
  const auto run_range = [](int64_t first, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    const Fault fault = job.machine.run(job.kernel, job.build, first, end);
    for (Fault known = FAULT_NONE; known < fault;)
      if (job.fault.compare_exchange_weak(known, fault)) break;
  };
  return torch.parallel_for(0, tiles, kernel.grain, run_range, &job) ? FAULT_MEMORY
                                                                     : job.fault.load();
}

int launch_on_cuda(void* function, const void* parameters, const CudaGrid& grid, void* stream) {
  void* arguments[] = {const_cast<void*>(parameters)};
  LaunchAttribute early{PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
  const LaunchConfiguration configuration{
      {unsigned(grid.blocks), unsigned(grid.parts), unsigned(grid.calls)},
      {unsigned(grid.threads_across), unsigned(grid.threads_down), 1},
      unsigned(grid.shared_bytes),
      stream,
      &early,
      grid.starts_early};
  return cuda.launch_kernel(&configuration, function, arguments, nullptr);
}

bool is_capturing(void* stream) {
  int status = 0;
  return cuda.capture_status(stream, &status) == 0 && status != 0;
}

std::string cuda_error_text(int status) {
  const char* text = nullptr;
  cuda.error_text(status, &text);
  return text ? text : std::to_string(status);
}

CudaContextGuard::CudaContextGuard(void* context) {
  void* current = nullptr;
  if (context && (cuda.get_context(&current) || current != context))
    pushed = cuda.push_context(context) == 0;
}

CudaContextGuard::~CudaContextGuard() {
  void* popped;
  if (pushed) cuda.pop_context(&popped);
}
