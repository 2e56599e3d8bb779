// The CUDA machine: an accumulator machine in which each thread holds E elements of one row.
//
// The accumulator is in hardware registers. All other values are in shared memory, where a thread
// touches only its own part, so most instructions need no barrier. A load is an asynchronous copy
// of raw bytes; they are converted when they are used. E is defined by the compiler's command line.
#include "cuda_math.cuh"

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

template <int Bytes>
DVM_INLINE void start_copy(void* to_shared, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
               :: "r"(unsigned(__cvta_generic_to_shared(to_shared))), "l"(from), "n"(Bytes) : "memory");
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

// The E elements of a register or of a tensor, as they are stored.
template <int Size>
struct alignas(16) Packed {
  static constexpr int PLANES = (E * Size + 15) / 16;
  unsigned words[4 * PLANES];

  __device__ unsigned element(int e) const { return words[e * Size / 4] >> e * Size % 4 * 8; }
};

struct Machine {
  const Kernel& k;
  char* planes;  // this thread's part of the first plane
  Int* narrows;
  unsigned threads, thread;

  unsigned position[MAX_AXES];
  Int first_lane;
  int remaining;  // lanes from first_lane on; 0 for a thread beyond the tensor
  bool in_rows, is_first_step;
  float acc[E];

  __device__ char* plane(unsigned reg, int n) const { return planes + (number_of(reg) + n) * threads * 16; }
  __device__ char* byte_of(unsigned reg, int byte) const { return plane(reg, byte / 16) + byte % 16; }
  __device__ Int& narrow(unsigned reg) const { return narrows[number_of(reg) * threads]; }

  // Runs of k.vector neighbouring elements alternate between the threads of a row.
  __device__ int lane_of(int e) const { return (e & -k.vector) * k.tile_lanes + (e & (k.vector - 1)); }
  __device__ bool is_full() const { return lane_of(E - 1) < remaining; }

  __device__ void seek_segment(unsigned segment, bool is_inside) {
    first_lane = Int(segment) * (k.tile_lanes * E) + threadIdx.x * k.vector;
    remaining = is_inside ? int(max(min(k.lanes - first_lane, Int(1 << 30)), Int(0))) : 0;
  }

  __device__ void seek(unsigned number, int first_axis, int end_axis) {
    FOR_EACH(axis, MAX_AXES) {
      if (axis >= end_axis) break;
      if (axis < first_axis) continue;
      const unsigned rest = divide(number, k.by_size[axis]);
      position[axis] = number - rest * unsigned(k.sizes[axis]);
      number = rest;
    }
  }

  __device__ Int offset_of(const Operand& operand) const {
    Int offset = first_lane * operand.lane_stride + position[0] * operand.strides[0];
    if (k.splits > 1) offset += blockIdx.y * operand.split_stride;
    FOR_EACH(axis, MAX_AXES - 1) {
      if (axis + 1 >= k.rank) break;
      offset += position[axis + 1] * operand.strides[axis + 1];
    }
    return offset;
  }

  __device__ char* address_of(const Operand& operand, int size) const {
    return reinterpret_cast<char*>(operand.address) + offset_of(operand) * size;
  }

  // Whether this thread's elements can move as aligned runs of V.
  template <int V, int Size>
  __device__ bool moves_in_runs(const Operand& operand, const char* address) const {
    constexpr unsigned ALIGNMENT = V * Size < 16 ? V * Size : 16;
    return V <= E && k.vector == V && operand.lane_stride == 1 &&
           unsigned(Int(address)) % ALIGNMENT == 0 && (remaining % V == 0 || is_full());
  }

  // Calls move(byte within the thread's elements, address) for pieces of at most 16 bytes.
  template <int V, int Size, class Move>
  __device__ void for_each_run(char* address, Move move) const {
    FOR_EACH(run, E / V) {
      const int lane = run * V * k.tile_lanes;
      if (lane < remaining)
        FOR_EACH(piece, (V * Size + 15) / 16) move(run * V * Size + piece * 16, address + lane * Size + piece * 16);
    }
  }

  template <int Size>
  __device__ Packed<Size> read_planes(unsigned reg) const {
    Packed<Size> packed;
    FOR_EACH(n, packed.PLANES) copy_now<16>(&packed.words[4 * n], plane(reg, n));
    return packed;
  }

  template <int Size>
  __device__ void write_planes(unsigned reg, const Packed<Size>& packed) const {
    FOR_EACH(n, packed.PLANES) copy_now<16>(plane(reg, n), &packed.words[4 * n]);
  }

  template <int V, int Size>
  __device__ bool load_runs(unsigned reg, const Operand& operand, char* address) const {
    if (!moves_in_runs<V, Size>(operand, address)) return false;
    for_each_run<V, Size>(address, [&](int byte, const char* from) {
      start_copy<(V * Size < 16 ? V * Size : 16)>(byte_of(reg, byte), from);
    });
    return true;
  }

  template <int Size>
  __device__ void load(unsigned reg, const Operand& operand) const {
    char* address = address_of(operand, Size);
    if (load_runs<8, Size>(reg, operand, address) || load_runs<4, Size>(reg, operand, address)) return;
    const Int stride = operand.lane_stride * Size;
    if constexpr (Size == 8) {
#pragma unroll 1
      for (int e = 0; e < E && lane_of(e) < remaining; ++e)
        start_copy<Size>(byte_of(reg, e * Size), address + lane_of(e) * stride);
    } else {
      using Type = typename Chunk<Size>::Type;
      Packed<Size> packed = {};
      if (stride == 0) {
        const unsigned value = remaining ? *reinterpret_cast<const Type*>(address) : 0;
        FOR_EACH(n, 4 * packed.PLANES) packed.words[n] = value * (0xffffffffu / Type(~0u));
      } else {
        FOR_EACH(e, E) {
          const unsigned value = lane_of(e) < remaining ? *reinterpret_cast<const Type*>(address + lane_of(e) * stride) : 0;
          packed.words[e * Size / 4] |= value << e * Size % 4 * 8;
        }
      }
      write_planes(reg, packed);
    }
  }

  __device__ void load(const Instruction& in) {
    const Operand& operand = k.operands[in.b];
    const int kind = operand.kind;
    if (kind == KIND_POSITION) {
      const Int start = operand.address + offset_of(operand);
      Packed<4> packed;
      FOR_EACH(e, E) packed.words[e] = __float_as_uint(float(int(start) + lane_of(e) * int(operand.lane_stride)));
      if (in.flags & FLAG_NARROW) narrow(in.result) = packed.words[0];
      else write_planes(in.result, packed);
    } else if (in.flags & FLAG_NARROW) {
      const char* address = address_of(operand, item_size(kind));
      if (!in_rows) narrow(in.result) = 0;
      else if (kind == KIND_FLOAT32) start_copy<4>(&narrow(in.result), address);
      else if (kind == KIND_INT64) start_copy<8>(&narrow(in.result), address);
      else narrow(in.result) = read_word(address, kind);
    } else if (kind == KIND_BFLOAT16 || kind == KIND_FLOAT16) {
      load<2>(in.result, operand);
    } else if (kind == KIND_FLOAT32 || kind == KIND_INT32) {
      load<4>(in.result, operand);
    } else if (kind == KIND_BOOL) {
      load<1>(in.result, operand);
    } else {
      load<8>(in.result, operand);
    }
    if (in.flags & FLAG_WAIT) wait_for_copies();
  }

  template <int V, int Size>
  __device__ bool store_runs(const Packed<Size>& packed, const Operand& operand, char* address) const {
    if (!moves_in_runs<V, Size>(operand, address)) return false;
    for_each_run<V, Size>(address, [&](int byte, char* to) {
      copy_now<(V * Size < 16 ? V * Size : 16)>(to, &packed.words[byte / 4]);
    });
    return true;
  }

  template <int Size>
  __device__ void store(const Packed<Size>& packed, const Operand& operand) const {
    char* address = address_of(operand, Size);
    if (store_runs<8>(packed, operand, address) || store_runs<4>(packed, operand, address)) return;
    FOR_EACH(e, E)
      if (lane_of(e) < remaining)
        *reinterpret_cast<typename Chunk<Size>::Type*>(address + lane_of(e) * operand.lane_stride * Size) = packed.element(e);
  }

  __device__ void store(const Instruction& in) {
    const Operand& operand = k.operands[in.b];
    const int kind = operand.kind;
    if (in.flags & FLAG_NARROW) {
      if (in_rows && threadIdx.x == 0) write_word(address_of(operand, item_size(kind)), kind, single(in.a));
      return;
    }
    const bool is_int = kind == KIND_INT32 || kind == KIND_INT64;
    if (!is_int) fetch_accumulator(in.a);
    if (in.flags & FLAG_ONCE && threadIdx.y) return;
    if (kind == KIND_BFLOAT16 || kind == KIND_FLOAT16) {
      Packed<2> packed;
      if (kind == KIND_BFLOAT16) FOR_EACH(n, E / 2) packed.words[n] = pack_bfloat16(acc[2 * n], acc[2 * n + 1]);
      else FOR_EACH(n, E / 2) packed.words[n] = pack_float16(acc[2 * n], acc[2 * n + 1]);
      store(packed, operand);
    } else if (kind == KIND_FLOAT32) {
      store(pack(acc), operand);
    } else if (kind == KIND_BOOL) {
      Packed<1> packed = {};
      FOR_EACH(e, E) packed.words[e / 4] |= unsigned(acc[e] != 0.0f) << e % 4 * 8;
      store(packed, operand);
    } else {
      char* address = address_of(operand, item_size(kind));
#pragma unroll 1
      for (int e = 0; e < E && lane_of(e) < remaining; ++e)
        write_word(address + lane_of(e) * operand.lane_stride * item_size(kind), kind, word(in.a, e));
    }
  }

  __device__ static Packed<4> pack(const float (&values)[E]) {
    Packed<4> packed;
    FOR_EACH(e, E) packed.words[e] = __float_as_uint(values[e]);
    return packed;
  }

  // A register or constant with one value for the whole row.
  __device__ static bool is_single(unsigned reg) { return reg >= KIND_NARROW << KIND_SHIFT; }
  __device__ Int single(unsigned reg) const {  // an absent operand reads the first constant
    return kind_of(reg) == KIND_NARROW ? narrow(reg) : k.constants[number_of(reg)];
  }

  __device__ Int word(unsigned reg, int e) const {
    if (is_single(reg) || !reg) return single(reg);
    return read_word(byte_of(reg, e * item_size(kind_of(reg))), kind_of(reg));
  }

  __device__ void put_word(unsigned reg, int e, Int value) const {
    write_word(byte_of(reg, e * item_size(kind_of(reg))), kind_of(reg), value);
  }

  __device__ void fetch(unsigned reg, float (&values)[E]) const {
    const int kind = kind_of(reg);
    if (kind == KIND_BFLOAT16) {
      const Packed<2> packed = read_planes<2>(reg);
      FOR_EACH(e, E) values[e] = as_float(e % 2 ? packed.words[e / 2] & 0xffff0000u : packed.words[e / 2] << 16);
    } else if (kind == KIND_FLOAT32) {
      const Packed<4> packed = read_planes<4>(reg);
      FOR_EACH(e, E) values[e] = as_float(packed.words[e]);
    } else if (is_single(reg)) {
      const float value = as_float(unsigned(single(reg)));
      FOR_EACH(e, E) values[e] = value;
    } else if (kind == KIND_FLOAT16) {
      const Packed<2> packed = read_planes<2>(reg);
      FOR_EACH(e, E) values[e] = from_float16(packed.element(e));
    } else if (kind == KIND_BOOL) {
      const Packed<1> packed = read_planes<1>(reg);
      FOR_EACH(e, E) values[e] = packed.element(e) & 0xff ? 1.0f : 0.0f;
    } else {
      FOR_EACH(e, E) values[e] = acc[e];
    }
  }

  __device__ void fetch_accumulator(unsigned reg) {
    if (kind_of(reg) != KIND_ACCUMULATOR) fetch(reg, acc);
  }

  // The cheapest ops, with a single number as their second operand, skip spreading it.
  __device__ bool map_with_single(const Instruction& in) {
    const float b = as_float(unsigned(single(in.b)));
    if (in.opcode == OP_MUL_F) FOR_EACH(e, E) acc[e] = acc[e] * b;
    else if (in.opcode == OP_ADD_F) FOR_EACH(e, E) acc[e] = acc[e] + b;
    else if (in.opcode == OP_SUB_F) FOR_EACH(e, E) acc[e] = acc[e] - b;
    else return false;
    return true;
  }

  __device__ void map_floats(const Instruction& in) {
    float second[E], third[E];
    const bool has_single = !in.c && is_single(in.b);
    if (in.c) fetch(in.c, third);
    if (in.b && !has_single) fetch(in.b, second);
    fetch_accumulator(in.a);
    if (!has_single || !map_with_single(in)) {
      if (has_single) {
        const float value = as_float(unsigned(single(in.b)));
        FOR_EACH(e, E) second[e] = value;
      }
      switch (in.opcode) {
#define X(OPCODE, arity, In, Out, expression)                                          \
  case OPCODE:                                                                         \
    FOR_EACH(e, E) {                                                                   \
      const float a = acc[e], b = arity > 1 ? second[e] : 0, c = arity > 2 ? third[e] : 0; \
      acc[e] = expression;                                                             \
    }                                                                                  \
    break;
        DVM_FLOAT_OPS(X)
#undef X
        default: __builtin_unreachable();
      }
    }
    if (kind_of(in.result) != KIND_ACCUMULATOR) write_planes(in.result, pack(acc));
  }

  __device__ void map_words(const Instruction& in) {
    const bool is_narrow = in.flags & FLAG_NARROW;
    if (is_narrow) {
      narrow(in.result) = apply_to_words(in.opcode, single(in.a), single(in.b), single(in.c));
      return;
    }
#pragma unroll 1
    for (int e = 0; e < E && lane_of(e) < remaining; ++e)
      put_word(in.result, e, apply_to_words(in.opcode, word(in.a, e), word(in.b, e), word(in.c, e)));
  }

  // Adds this thread's elements to a running total: one number, or in column mode E of them.
  template <class Combine>
  __device__ void fold(const Instruction& in, float identity, Combine combine) {
    fetch_accumulator(in.a);
    float values[E];
    FOR_EACH(e, E) values[e] = acc[e];
    if (!is_full()) FOR_EACH(e, E) values[e] = lane_of(e) < remaining ? values[e] : identity;
    if (k.mode == MODE_ROW) {
      FOR_EACH(level, 4) FOR_EACH(e, E >> (level + 1)) values[e] = combine(values[e], values[e + (E >> (level + 1))]);
      float& total = reinterpret_cast<float&>(narrow(in.result));
      total = combine(is_first_step ? identity : total, values[0]);
      return;
    }
    if (!is_first_step) {
      const Packed<4> totals = read_planes<4>(in.result);
      FOR_EACH(e, E) values[e] = combine(as_float(totals.words[e]), values[e]);
    }
    write_planes(in.result, pack(values));
  }

  template <class Combine>
  __device__ void fold(const Instruction& in, Int identity, Combine combine) {
    const bool by_row = k.mode == MODE_ROW;
#pragma unroll 1
    for (int e = 0; e < E; ++e) {
      Int& total = by_row ? narrow(in.result) : *reinterpret_cast<Int*>(byte_of(in.result, 8 * e));
      const Int before = is_first_step && !(by_row && e) ? identity : total;
      total = lane_of(e) < remaining ? combine(before, word(in.a, e)) : before;
    }
  }

  // Joins the totals of the threads that share a row, or in column mode a column.
  template <class T, class Combine>
  __device__ void finish(const Instruction& in, Combine combine) {
    if (k.mode == MODE_COLUMN) {
      for (unsigned half = k.tile_rows / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.y >= half) continue;
#pragma unroll 4
        for (int e = 0; e < E; ++e) {
          char* mine = byte_of(in.result, e * sizeof(T));
          T& total = *reinterpret_cast<T*>(mine);
          total = combine(total, *reinterpret_cast<T*>(mine + half * k.tile_lanes * 16));
        }
      }
      __syncthreads();
      return;
    }
    T& total = reinterpret_cast<T&>(narrow(in.result));
    T value = total;
    const int group = min(k.tile_lanes & -k.tile_lanes, 32);
    FOR_EACH(level, 5)
      if (group > 1 << level) value = combine(value, __shfl_xor_sync(~0u, value, 1 << level));
    if (k.tile_lanes > group) {
      Int* exchange = narrows + k.narrow_registers * threads;
      __syncthreads();
      reinterpret_cast<T&>(*exchange) = value;
      __syncthreads();
      exchange -= threadIdx.x;
      value = reinterpret_cast<T&>(*exchange);
      for (int other = group; other < k.tile_lanes; other += group)
        value = combine(value, reinterpret_cast<T&>(exchange[other]));
    }
    total = value;
  }

  __device__ void enter_step(unsigned step, bool is_real, unsigned own_segment) {
    if (k.mode == MODE_ROW) {
      const unsigned loop = divide(step, k.by_segments);
      seek_segment(step - loop * unsigned(k.segments), in_rows && is_real);
      seek(loop, k.row_rank, k.rank);
    } else {
      const unsigned loop = step * k.tile_rows + threadIdx.y;
      seek_segment(own_segment, is_real && loop < k.loops);
      seek(loop, k.row_rank, k.rank);
    }
  }

  __device__ void run() {
    threads = k.tile_lanes * k.tile_rows;
    thread = threadIdx.y * k.tile_lanes + threadIdx.x;
    planes = reinterpret_cast<char*>(shared_memory + thread);
    narrows = reinterpret_cast<Int*>(shared_memory + k.registers * threads) + thread;
    is_first_step = true;

    const unsigned row_block = k.mode == MODE_ROW ? blockIdx.x : divide(blockIdx.x, k.by_segments);
    const unsigned segment = k.mode == MODE_ROW ? 0 : blockIdx.x - row_block * unsigned(k.segments);
    const unsigned row = k.mode == MODE_COLUMN ? row_block : row_block * k.tile_rows + threadIdx.y;
    in_rows = row < k.rows;
    FOR_EACH(axis, MAX_AXES) position[axis] = 0;
    seek(row, 0, k.row_rank);
    seek_segment(segment, in_rows);

    // The parts of a split reduction take turns, so that together they read memory in order.
    unsigned step = 0;
    int loop_start = 0;
    for (int at = 0; at < k.instruction_count; ++at) {
      const Instruction& in = k.code[at];
      const int opcode = in.opcode;
      if (opcode >= OP_ADD_F) {
        if (in.flags & (FLAG_NARROW | FLAG_INTS)) map_words(in);
        else map_floats(in);
      } else if (opcode == OP_LOAD) {
        load(in);
      } else if (opcode == OP_STORE) {
        store(in);
      } else if (opcode <= OP_END) {
        is_first_step = opcode == OP_LOOP;
        step = is_first_step ? blockIdx.y : step + k.splits;
        if (is_first_step) loop_start = at;
        if (is_first_step || step < k.steps) {
          // A part with no steps still runs its loop once, over nothing, to start its totals.
          enter_step(step, step < k.steps, segment);
          at = loop_start;
        } else {
          seek_segment(segment, in_rows);
          seek(0, k.row_rank, k.rank);
        }
      } else {
        switch (opcode) {
#define X(FOLD, FINISH, T, identity, combine)                              \
  case FOLD: fold(in, identity, [](T a, T b) { return combine; }); break;   \
  case FINISH: finish<T>(in, [](T a, T b) { return combine; }); break;
          DVM_REDUCTIONS(X)
#undef X
        }
      }
    }
  }
};

extern "C" __global__ void dvm_machine(const __grid_constant__ Kernel kernel) {
  Machine machine{kernel};
  machine.run();
}
