/* The few CANN functions that must do something for torch_npu to start without a card.
 * Device memory is host memory. Kernels are counted and never run. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long launches, longest;
static char handles[4096];
static unsigned next_handle;

long stand_in_launches(void) { return __atomic_load_n(&launches, __ATOMIC_SEQ_CST); }

/* Each call gives the longest since the last. A DVM kernel's arguments are its bytecode. */
long stand_in_longest_arguments(void) { return __atomic_exchange_n(&longest, 0, __ATOMIC_SEQ_CST); }

static int launch(long argument_bytes) {
  __atomic_add_fetch(&launches, 1, __ATOMIC_SEQ_CST);
  if (argument_bytes > longest) longest = argument_bytes;
  return 0;
}

int aclrtLaunchKernelWithHostArgs(void *kernel, uint32_t blocks, void *stream, void *settings,
                                  void *arguments, size_t bytes) {
  return launch(bytes);
}

int rtKernelLaunch(void *kernel, uint32_t blocks, void *arguments, uint32_t bytes) {
  return launch(bytes);
}

const char *aclrtGetSocName(void) {
  const char *name = getenv("STAND_IN_SOC");
  return name ? name : "Ascend910B1";
}

const char *aclGetRecentErrMsg(void) { return ""; }

static int put(int32_t *out, int32_t value) {
  *out = value;
  return 0;
}

int aclrtGetDeviceCount(int32_t *count) { return put(count, 1); }
int aclrtGetDevice(int32_t *device) { return put(device, 0); }
int aclrtQueryEventStatus(void *event, int32_t *status) { return put(status, 1); }

static int new_handle(void **out) {
  *out = handles + __atomic_fetch_add(&next_handle, 1, __ATOMIC_SEQ_CST) % sizeof handles;
  return 0;
}

int aclrtGetCurrentContext(void **out) {
  *out = handles;
  return 0;
}

int aclrtCreateStream(void **out) { return new_handle(out); }
int aclrtCreateStreamWithConfig(void **out) { return new_handle(out); }
int aclrtCreateEventWithFlag(void **out) { return new_handle(out); }
int aclrtCreateEventExWithFlag(void **out) { return new_handle(out); }

static int release(void *memory) {
  free(memory);
  return 0;
}

int aclrtMalloc(void **out, size_t size) { return posix_memalign(out, 512, size); }
int aclrtMallocAlign32(void **out, size_t size) { return posix_memalign(out, 512, size); }
int aclrtMallocHost(void **out, size_t size) { return posix_memalign(out, 512, size); }
int aclrtFree(void *memory) { return release(memory); }
int aclrtFreeHost(void *memory) { return release(memory); }

int aclrtMemcpy(void *to, size_t room, const void *from, size_t count) {
  memmove(to, from, count);
  return 0;
}

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t count) {
  return aclrtMemcpy(to, room, from, count);
}

int aclrtGetMemInfo(int kind, size_t *available, size_t *total) {
  *available = *total = (size_t)8 << 30;
  return 0;
}

int aclGetDeviceCapability(uint32_t device, int kind, int64_t *value) {
  const int64_t cube_cores = 24, vector_cores = 48, l2_bytes = 192 << 20;
  *value = kind == 0 ? cube_cores : kind == 1 ? vector_cores : l2_bytes;
  return 0;
}

size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }

int aclGetCompileopt(int option, char *value, size_t room) {
  snprintf(value, room, "disable");
  return 0;
}

int aclrtGetSysParamOpt(int option, int64_t *value) {
  *value = 0;
  return 0;
}
