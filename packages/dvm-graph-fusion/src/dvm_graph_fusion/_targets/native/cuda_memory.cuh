// A CUDA thread's place in the loop nest, and how its E elements move to and from tensors.
#pragma once
#include "cuda_math.cuh"
#include "cuda_steps.h"

extern __shared__ uint4 shared_memory[];

template <int Bytes>
struct Chunk;
template <>
struct Chunk<1> {
  using Type = unsigned char;
};
template <>
struct Chunk<2> {
  using Type = unsigned short;
};
template <>
struct Chunk<4> {
  using Type = unsigned;
};
template <>
struct Chunk<8> {
  using Type = uint2;
};
template <>
struct Chunk<16> {
  using Type = uint4;
};

// Data that is read once goes round the L1 cache, most of which is given to shared memory.
template <int Bytes, bool Streams = false>
DVM_INLINE void start_copy(void* to_shared, const void* from) {
#if __CUDA_ARCH__ >= 800 && !defined(DVM_STEPS)
  const unsigned to = __cvta_generic_to_shared(to_shared);
  if constexpr (Streams && Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(Bytes)
                 : "memory");
#else
  using Type = typename Chunk<Bytes>::Type;
  __builtin_assume(__isGlobal(from));
  *static_cast<Type*>(to_shared) = *static_cast<const Type*>(from);
#endif
}

DVM_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800 && !defined(DVM_STEPS)
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

DVM_INLINE unsigned divide(unsigned number, Divider by) {
  return (__umulhi(number, by.magic) + number) >> by.shift;
}

// Keeps the compiler from computing what depends on a value ahead of the interpreter's loop,
// where every handler's share would take up hardware registers at once.
DVM_INLINE int here(int value) {
  if (!IS_SPECIALIZED) asm volatile("" : "+r"(value));
  return value;
}

template <class T>
DVM_INLINE T& as(char* place) {
  return *reinterpret_cast<T*>(place);
}

#ifdef DVM_STEPS
// Each plane is a variable of its own: the compiler gives up on keeping one large array in
// registers.
struct Place {
  char* const* variables;
  int offset;
  template <class Number>
  DVM_MEMBER Place operator+(Number bytes) const {
    return {variables, offset + int(bytes)};
  }
  DVM_MEMBER operator char*() const {
    return variables[offset / NARROW_PLANE] + offset % NARROW_PLANE;
  }
};
#else
using Place = char*;
#endif

DVM_INLINE char* byte_of(Place planes, int byte) { return planes + byte / 16 * PLANE + byte % 16; }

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
  DVM_MEMBER int of(int e) const { return (e & -vector) * threads + (e & (vector - 1)); }
  DVM_MEMBER bool has(int e) const { return of(e) < remaining; }
  // Unless it has all E.
  DVM_MEMBER int count() const {
    const int period = vector * threads, whole = remaining / period;
    return whole * vector + min(remaining - whole * period, vector);
  }
};

template <int Size>
DVM_INLINE void gather(Place planes, const char* from, Int stride, Lanes lanes) {
  using Type = typename Chunk<Size>::Type;
  if constexpr (Size >= 4) {
    FOR_EACH(e, E)
      if (lanes.has(e)) start_copy<Size>(byte_of(planes, e * Size), from + lanes.of(e) * stride);
  } else {
    Type values[E];  // all are loaded before any is stored, so that they are in flight together
    FOR_EACH(e, E)
      values[e] = lanes.has(e) ? *reinterpret_cast<const Type*>(from + lanes.of(e) * stride) : 0;
    FOR_EACH(e, E) as<Type>(byte_of(planes, e * Size)) = values[e];
  }
}

DVM_OUTLINED void gather(Place planes, const char* from, Int stride, int size, Lanes lanes) {
#ifndef DVM_STEPS
  __builtin_assume(__isShared(planes));
#endif
  if (stride == 0 && size < 8) {
    unsigned word = !lanes.remaining ? 0
                    : size == 4      ? *reinterpret_cast<const unsigned*>(from)
                    : size == 2      ? *reinterpret_cast<const unsigned short*>(from) * 0x10001u
                                     : *reinterpret_cast<const unsigned char*>(from) * 0x1010101u;
    FOR_EACH_ROLLED(n, (E * size + 15) / 16)
      as<uint4>(planes + n * PLANE) = {word, word, word, word};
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

// An indexed operand's elements, for one thread. An index out of range aborts the kernel.
struct Indexed {
  char* first;
  const char* first_index;
  Int lane_bytes, index_lane_bytes, index_bytes;
  int index_kind, index_size;

  DVM_MEMBER char* at(int lane) const {
    const char* place = first_index + lane * index_lane_bytes;
    const Int index = index_kind == KIND_INT32 ? *reinterpret_cast<const int*>(place)
                                               : *reinterpret_cast<const Int*>(place);
    return first + lane * lane_bytes + v_checked_index(index, index_size) * index_bytes;
  }
};

DVM_OUTLINED void gather_indexed(Place planes, const Indexed from, int size, Lanes lanes) {
  FOR_EACH_ROLLED(e, E) {
    char* to = byte_of(planes, e * size);
    const char* source = lanes.has(e) ? from.at(lanes.of(e)) : nullptr;
    if (size == 1) as<unsigned char>(to) = source ? *source : 0;
    else if (size == 2) as<short>(to) = source ? *reinterpret_cast<const short*>(source) : 0;
    else if (size == 4) as<int>(to) = source ? *reinterpret_cast<const int*>(source) : 0;
    else as<Int>(to) = source ? *reinterpret_cast<const Int*>(source) : 0;
  }
}

DVM_OUTLINED void store_indexed(const Indexed to, int lane, int kind, Int word) {
  write_word(to.at(lane), kind, word);
}

struct Cursor {
  const CudaKernel& k;
#ifdef DVM_STACK
  const uint3 threadIdx, blockIdx;  // hide CUDA's own, which count through the whole stack
#endif
  unsigned row, loop;  // numbers of the points of the kept and of the reduced outer axes
  Int first_lane;
  int remaining;  // lanes from first_lane on; 0 for a thread beyond the tensor

  DVM_MEMBER Lanes lanes() const { return {here(k.vector), here(k.tile_lanes), remaining}; }
  DVM_MEMBER bool in_rows() const { return DVM_WHOLE_TILES || row < unsigned(k.rows); }

  DVM_MEMBER void seek(unsigned segment, bool is_inside) {
    first_lane = Int(segment) * (k.tile_lanes * E) + threadIdx.x * k.vector;
    remaining = DVM_WHOLE_TILES ? 1 << 30
                : is_inside     ? int(max(min(k.lanes - first_lane, Int(1 << 30)), Int(0)))
                                : 0;
  }

  // The offset in elements of this thread's row, which most kernels find with one multiply.
  DVM_MEMBER Int row_offset(const Operand& operand) const {
    if (k.rank == 1 && k.splits == 1) return row * operand.strides[0];
    Int offset = Int(blockIdx.y) * operand.split_stride;
    unsigned number = row;
    FOR_EACH_ROLLED(axis, MAX_AXES) {
      if (axis >= k.rank) break;
      if (axis == k.row_rank) number = loop;
      const unsigned rest = divide(number, k.by_size[axis]);
      offset += (number - rest * unsigned(k.sizes[axis])) * operand.strides[axis];
      number = rest;
    }
    return offset;
  }

  DVM_MEMBER Int offset_of(const Operand& operand) const {
    return row_offset(operand) + first_lane * operand.lane_stride;
  }

  DVM_MEMBER char* address_of(const Operand& operand, int size) const {
    return reinterpret_cast<char*>(operand.address) + offset_of(operand) * size;
  }

  DVM_MEMBER Indexed indexed(const Operand& operand, const Operand& index) const {
    const Int size = item_size(operand.kind), index_size = item_size(index.kind);
    return {address_of(operand, size),   address_of(index, index_size),
            operand.lane_stride * size,  index.lane_stride * index_size,
            operand.index_stride * size, index.kind,
            operand.index_size};
  }

  // Whether a run of V is cut short by the end of the row.
  template <int V>
  DVM_MEMBER bool is_ragged() const {
    return !DVM_WHOLE_RUNS && remaining % V && remaining < (E - V) * here(k.tile_lanes) + V;
  }

  // Calls move(byte within the thread's elements, address) for pieces of at most 16 bytes.
  template <int V, int Size, class Move>
  DVM_MEMBER void for_each_run(char* address, Move move) const {
    const int stride = V * here(k.tile_lanes);
    FOR_EACH(run, E / V) {
      if (run * stride < remaining)
        FOR_EACH(piece, (V * Size + 15) / 16)
          move(run * V * Size + piece * 16, address + piece * 16);
      address += stride * Size;
    }
  }

  DVM_MEMBER void load_strided(Place planes, const Operand& operand, int size) const {
    gather(planes, address_of(operand, size), operand.lane_stride, size, lanes());
  }

  // Only a specialized build moves runs, which keeps the interpreter small.
  DVM_MEMBER void load_indexed(Place planes, const Operand& operand, const Operand& index,
                               bool in_runs) const {
    const Indexed from = indexed(operand, index);
    const int size = item_size(operand.kind);
    if (index.lane_stride) return gather_indexed(planes, from, size, lanes());
    char* address = remaining ? from.at(0) : from.first;
    if (IS_SPECIALIZED && in_runs && size == 2 && E >= 8 && k.vector == 8 && !is_ragged<8>())
      load_runs<8, 2>(planes, address, false);
    else if (IS_SPECIALIZED && in_runs && size == 2 && k.vector == 4 && !is_ragged<4>())
      load_runs<4, 2>(planes, address, false);
    else if (IS_SPECIALIZED && in_runs && size == 4 && k.vector == 4 && !is_ragged<4>())
      load_runs<4, 4>(planes, address, false);
    else gather(planes, address, operand.lane_stride, size, lanes());
  }

  template <int V, int Size>
  DVM_MEMBER void load_runs(Place planes, const Operand& operand, bool is_reused) const {
    char* const first = reinterpret_cast<char*>(operand.address);
    char* const address = first + (row_offset(operand) + first_lane) * Size;
    load_runs<V, Size>(planes, address, is_reused);
    // A block that waits at a barrier in each round keeps memory busy by asking for the next.
    const Int ahead = k.splits * k.tile_rows;
    if (DVM_PREFETCHES && !is_reused && loop + ahead < k.loops)
      for_each_run<V, Size>(address + ahead * operand.strides[1] * Size, [](int, char* from) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
      });
  }

  template <int V, int Size>
  DVM_MEMBER void load_runs(Place planes, char* address, bool is_reused) const {
    constexpr int BYTES = V * Size < 16 ? V * Size : 16;
    if (is_reused || BYTES < 16)
      for_each_run<V, Size>(
          address, [&](int byte, char* from) { start_copy<BYTES>(byte_of(planes, byte), from); });
    else
      for_each_run<V, Size>(address, [&](int byte, char* from) {
        start_copy<BYTES, true>(byte_of(planes, byte), from);
      });
  }

  // word(n) gives the nth four bytes of the thread's elements, as they are stored.
  template <int V, int Size, class Word>
  DVM_MEMBER void store_runs(char* address, Word word) const {
    constexpr int BYTES = V * Size < 16 ? V * Size : 16;
    for_each_run<V, Size>(address, [&](int byte, char* to) {
      const int n = byte / 4;
      if constexpr (BYTES == 16)
        __stwb(reinterpret_cast<uint4*>(to), {word(n), word(n + 1), word(n + 2), word(n + 3)});
      else if constexpr (BYTES == 8) __stwb(reinterpret_cast<uint2*>(to), {word(n), word(n + 1)});
      else __stwb(reinterpret_cast<unsigned*>(to), word(n));
    });
  }

  template <int Size, class Word>
  DVM_MEMBER void store(const Operand& operand, bool in_runs, float (&values)[E], Word word) const {
    char* address = address_of(operand, Size);
    if (E >= 8 && in_runs && k.vector == 8 && !is_ragged<8>())
      return store_runs<8, Size>(address, word);
    if (in_runs && k.vector == 4 && !is_ragged<4>()) return store_runs<4, Size>(address, word);
    const Lanes mine = lanes();
    DVM_ROLLED
    for (int first = 0; first < E; first += 4) {
      FOR_EACH(n, 4) {
        char* to = address + mine.of(first + n) * operand.lane_stride * Size;
        if (mine.has(first + n))
          as<typename Chunk<Size>::Type>(to) = word(n * Size / 4) >> n * Size % 4 * 8;
      }
      const float stored[] = {values[0], values[1], values[2], values[3]};
      rotate(values, stored);
    }
  }
};
