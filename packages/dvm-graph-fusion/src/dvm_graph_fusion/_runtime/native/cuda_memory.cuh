// A CUDA thread's place in the loop nest, and how its E elements move to and from tensors.
#pragma once
#include "cuda_math.cuh"
#include "cuda_steps.h"

#define FOR_EACH(n, count) _Pragma("unroll") for (int n = 0; n < (count); ++n)

extern __shared__ uint4 shared_memory[];

template <int Bytes> struct Chunk;
template <> struct Chunk<1> { using Type = unsigned char; };
template <> struct Chunk<2> { using Type = unsigned short; };
template <> struct Chunk<4> { using Type = unsigned; };
template <> struct Chunk<8> { using Type = uint2; };
template <> struct Chunk<16> { using Type = uint4; };

template <int Bytes>
DVM_INLINE void copy_now(void* to, const void* from) {
  using Type = typename Chunk<Bytes>::Type;
  *static_cast<Type*>(to) = *static_cast<const Type*>(from);
}

// Data that is read once goes round the L1 cache, most of which is given to shared memory.
template <int Bytes, bool Streams = false>
DVM_INLINE void start_copy(void* to_shared, const void* from) {
#if __CUDA_ARCH__ >= 800
  const unsigned to = __cvta_generic_to_shared(to_shared);
  if constexpr (Streams && Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(Bytes) : "memory");
#else
  copy_now<Bytes>(to_shared, from);
#endif
}

DVM_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

DVM_INLINE unsigned divide(unsigned number, Divider by) {
  return (__umulhi(number, by.magic) + number) >> by.shift;
}

// Keeps the compiler from computing what depends on a value ahead of the interpreter's loop,
// where every handler's share would take up hardware registers at once.
DVM_INLINE int here(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
DVM_INLINE T& as(char* place) { return *reinterpret_cast<T*>(place); }

DVM_INLINE char* byte_of(char* planes, int byte) { return planes + byte / 16 * PLANE + byte % 16; }

// Drops the first values and appends others. A loop that does this can work on the first few alone,
// which keeps its code short, as hardware registers cannot be indexed.
template <int Count>
DVM_INLINE void rotate(float (&values)[E], const float (&appended)[Count]) {
  FOR_EACH(e, E - Count) values[e] = values[e + Count];
  FOR_EACH(n, Count) values[E - Count + n] = appended[n];
}

// Runs of `vector` neighbouring elements alternate between the threads of a row.
struct Lanes {
  int vector, threads, remaining;
  __device__ int of(int e) const { return (e & -vector) * threads + (e & (vector - 1)); }
  __device__ bool has(int e) const { return of(e) < remaining; }
};

template <int Size>
DVM_INLINE void gather(char* planes, const char* from, Int stride, Lanes lanes) {
  using Type = typename Chunk<Size>::Type;
  if constexpr (Size >= 4) {
#pragma unroll 4
    for (int e = 0; e < E; ++e)
      if (lanes.has(e)) start_copy<Size>(byte_of(planes, e * Size), from + lanes.of(e) * stride);
  } else {
    constexpr int BATCH = E < 16 ? E : 16;  // loads that are in flight together
#pragma unroll 1
    for (int first = 0; first < E; first += BATCH) {
      Type values[BATCH];
      FOR_EACH(n, BATCH)
        values[n] = lanes.has(first + n) ? *reinterpret_cast<const Type*>(from + lanes.of(first + n) * stride) : 0;
      FOR_EACH(n, BATCH) as<Type>(byte_of(planes, (first + n) * Size)) = values[n];
    }
  }
}

__device__ __noinline__ void gather(char* planes, const char* from, Int stride, int size, Lanes lanes) {
  __builtin_assume(__isShared(planes));
  if (stride == 0 && size < 8) {
    unsigned word = !lanes.remaining ? 0
                    : size == 4      ? *reinterpret_cast<const unsigned*>(from)
                    : size == 2      ? *reinterpret_cast<const unsigned short*>(from) * 0x10001u
                                     : *reinterpret_cast<const unsigned char*>(from) * 0x1010101u;
    for (int byte = 0; byte < E * size; byte += 16) as<uint4>(byte_of(planes, byte)) = {word, word, word, word};
  } else if (size == 2) {
    gather<2>(planes, from, stride * 2, lanes);
  } else if (size == 4) {
    gather<4>(planes, from, stride * 4, lanes);
  } else if (size == 1) {
    gather<1>(planes, from, stride, lanes);
  } else {
    gather<8>(planes, from, stride * 8, lanes);
  }
}

struct Cursor {
  const CudaKernel& k;
  unsigned row, loop;  // numbers of the points of the kept and of the reduced outer axes
  Int first_lane;
  int remaining;  // lanes from first_lane on; 0 for a thread beyond the tensor

  __device__ Lanes lanes() const { return {here(k.vector), here(k.tile_lanes), remaining}; }
  __device__ bool in_rows() const { return row < unsigned(k.rows); }

  __device__ void seek(unsigned segment, bool is_inside) {
    first_lane = Int(segment) * (k.tile_lanes * E) + threadIdx.x * k.vector;
    remaining = is_inside ? int(max(min(k.lanes - first_lane, Int(1 << 30)), Int(0))) : 0;
  }

  // The offset in elements of this thread's row, which most kernels find with one multiply.
  __device__ Int row_offset(const Operand& operand) const {
    if (k.rank == 1 && k.splits == 1) return row * operand.strides[0];
    Int offset = blockIdx.y * operand.split_stride;
    unsigned number = row;
#pragma unroll 1
    for (int axis = 0; axis < k.rank; ++axis) {
      if (axis == k.row_rank) number = loop;
      const unsigned rest = divide(number, k.by_size[axis]);
      offset += (number - rest * unsigned(k.sizes[axis])) * operand.strides[axis];
      number = rest;
    }
    return offset;
  }

  __device__ Int offset_of(const Operand& operand) const {
    return row_offset(operand) + first_lane * operand.lane_stride;
  }

  __device__ char* address_of(const Operand& operand, int size) const {
    return reinterpret_cast<char*>(operand.address) + offset_of(operand) * size;
  }

  // Whether a run of V is cut short by the end of the row.
  template <int V>
  __device__ bool is_ragged() const { return remaining % V && remaining < (E - V) * here(k.tile_lanes) + V; }

  // Calls move(byte within the thread's elements, address) for pieces of at most 16 bytes.
  template <int V, int Size, class Move>
  __device__ void for_each_run(char* address, Move move) const {
    const int stride = V * here(k.tile_lanes);
    FOR_EACH(run, E / V) {
      if (run * stride < remaining)
        FOR_EACH(piece, (V * Size + 15) / 16) move(run * V * Size + piece * 16, address + piece * 16);
      address += stride * Size;
    }
  }

  __device__ void load_strided(char* planes, const Operand& operand) const {
    const int size = item_size(operand.kind);
    gather(planes, address_of(operand, size), operand.lane_stride, size, lanes());
  }

  // Returns false if it must be done element by element.
  template <int V, int Size>
  __device__ bool load_runs(char* planes, const Operand& operand, bool is_reused) const {
    constexpr int BYTES = V * Size < 16 ? V * Size : 16;
    char* address = reinterpret_cast<char*>(operand.address) + (row_offset(operand) + first_lane) * Size;
    if (is_ragged<V>()) return false;
    if (is_reused || BYTES < 16)
      for_each_run<V, Size>(address, [&](int byte, char* from) { start_copy<BYTES>(byte_of(planes, byte), from); });
    else
      for_each_run<V, Size>(address, [&](int byte, char* from) { start_copy<BYTES, true>(byte_of(planes, byte), from); });
    return true;
  }

  // word(n) gives the nth four bytes of the thread's elements, as they are stored.
  template <int V, int Size, class Word>
  __device__ void store_runs(char* address, Word word) const {
    constexpr int BYTES = V * Size < 16 ? V * Size : 16;
    for_each_run<V, Size>(address, [&](int byte, char* to) {
      const int n = byte / 4;
      if constexpr (BYTES == 16) __stwb(reinterpret_cast<uint4*>(to), {word(n), word(n + 1), word(n + 2), word(n + 3)});
      else if constexpr (BYTES == 8) __stwb(reinterpret_cast<uint2*>(to), {word(n), word(n + 1)});
      else __stwb(reinterpret_cast<unsigned*>(to), word(n));
    });
  }

  template <int Size, class Word>
  __device__ void store(const Operand& operand, bool in_runs, float (&values)[E], Word word) const {
    char* address = address_of(operand, Size);
    if (E >= 8 && in_runs && k.vector == 8 && !is_ragged<8>()) return store_runs<8, Size>(address, word);
    if (in_runs && k.vector == 4 && !is_ragged<4>()) return store_runs<4, Size>(address, word);
    const Lanes mine = lanes();
#pragma unroll 1
    for (int first = 0; first < E; first += 4) {
      FOR_EACH(n, 4) {
        char* to = address + mine.of(first + n) * operand.lane_stride * Size;
        if (mine.has(first + n)) as<typename Chunk<Size>::Type>(to) = word(n * Size / 4) >> n * Size % 4 * 8;
      }
      const float stored[] = {values[0], values[1], values[2], values[3]};
      rotate(values, stored);
    }
  }
};
