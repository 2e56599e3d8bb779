// torch's stable C functions, its thread pool and the CUDA driver, all found at run time.
#pragma once
#include "machine.h"

// These throw std::runtime_error, naming what is missing.
void link_torch(const char* libtorch_cpu_path);
void link_cuda();

// An at::Tensor is one pointer to its implementation, which Python exposes as `_cdata`. So the
// address of this struct is the handle that the stable functions take.
struct TensorHandle {
  void* implementation;

  char* data() const;  // null if there is none
  void append_layout(std::vector<Int>& key) const;
  Int extent() const;  // bytes from the first element to the end of the last
};

struct Span {
  Int start, end;
  bool is_written;
};

bool a_write_overlaps(std::vector<Span>& spans);

// Page faults can cost more than the kernel that first writes to a large new tensor.
void prefer_huge_pages(char* memory, Int bytes);

bool select_cpu_machine(const std::string& name);
const CpuMachine& selected_cpu_machine();
Fault run_on_cpu(const CpuMachine& machine, const Kernel& kernel, CpuBuild build);

struct CudaGrid {
  Int blocks;
  int parts, threads_across, threads_down, shared_bytes;
  bool starts_early;  // before the stream's last kernel has ended, for which it waits by itself
  int calls = 1;
};

int launch_on_cuda(void* function, const void* parameters, const CudaGrid& grid, void* stream);
bool is_capturing(void* stream);
std::string cuda_error_text(int status);

// Makes a context current while it lives. A new thread has none, and it may be another device's.
class CudaContextGuard {
 public:
  explicit CudaContextGuard(void* context);
  ~CudaContextGuard();

 private:
  bool pushed = false;
};
