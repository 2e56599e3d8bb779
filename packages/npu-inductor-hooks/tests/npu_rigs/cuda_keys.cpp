// torch_npu aborts if a CUDA build of torch has registered its allocator's options first. The
// stand-in libraries are loaded between the two, so they make torch forget those.
#include <c10/core/AllocatorConfig.h>

__attribute__((constructor)) static void forget_cudas_options() {
  c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys().clear();
}
