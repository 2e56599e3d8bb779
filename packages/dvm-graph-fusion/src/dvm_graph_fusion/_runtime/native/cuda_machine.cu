// The CUDA machine: an accumulator machine in which each thread holds E elements of one row.
//
// The accumulator is in hardware registers. All other values are in shared memory, where a thread
// touches only its own part, so most steps need no barrier. A load is an asynchronous copy of raw
// bytes, which are converted when they are used. E is defined on the compiler's command line.
#include "cuda_memory.cuh"

// These share one handler, which calls a function for each element.
__device__ constexpr bool is_rare(int op) {
  return op == OP_POW_F || op == OP_FLOOR_DIV_F || op == OP_TRUNC_DIV_F || op == OP_REMAINDER_F ||
         op == OP_SIN_F || op == OP_COS_F || op == OP_EXPM1_F || op == OP_LOG1P_F ||
         op == OP_MUL_ADD_F || op == OP_MUL_MUL_F || op == OP_SUB_MUL_F;  // never decoded
}

struct Machine : Cursor {
  char *planes, *narrows;  // this thread's part of the first of each
  float acc[E];
  unsigned round;  // of the loop
  int loop_start;

  __device__ char* planes_of(unsigned thread) const {
    return reinterpret_cast<char*>(shared_memory) + thread / 32 * k.warp_bytes + thread % 32 * 16;
  }
  __device__ unsigned thread() const { return threadIdx.y * here(k.tile_lanes) + threadIdx.x; }
  __device__ bool is_first_round() const { return round == blockIdx.y; }

  // Whole registers by number, for the slower paths. An absent operand reads the first constant.
  __device__ Int single(unsigned reg) const {
    return kind_of(reg) == KIND_NARROW ? as<Int>(narrows + number_of(reg) * NARROW_PLANE)
                                       : k.constants[number_of(reg)];
  }
  __device__ char* element(unsigned reg, int e) const {
    return byte_of(planes + (SPREAD_PLANES + number_of(reg)) * PLANE, e * item_size(kind_of(reg)));
  }
  __device__ Int word(unsigned reg, int e) const {
    return !reg || kind_of(reg) >= KIND_NARROW ? single(reg) : read_word(element(reg, e), kind_of(reg));
  }

  // acc = function(acc, operand).
  template <int From, class Function>
  __device__ void map(unsigned place, Function function) {
    if constexpr (From == FROM_NARROW || From == FROM_CONSTANT) {
      const float b = From == FROM_NARROW ? as<float>(narrows + place) : as_float(unsigned(k.constants[place]));
      FOR_EACH(e, E) acc[e] = function(acc[e], b);
    } else {
      constexpr int SIZE = From == FROM_FLOAT32 ? 4 : From == FROM_BOOL ? 1 : 2, COUNT = 16 / SIZE;
      FOR_EACH(plane, (E + COUNT - 1) / COUNT) {
        const uint4 piece = as<uint4>(planes + place + plane * PLANE);
        const unsigned words[] = {piece.x, piece.y, piece.z, piece.w};
        FOR_EACH(n, COUNT < E ? COUNT : E) {
          const unsigned word = words[n * SIZE / 4], bits = word >> n * SIZE % 4 * 8;
          const float b = From == FROM_FLOAT32    ? as_float(word)
                          : From == FROM_BFLOAT16 ? as_float(n % 2 ? word & 0xffff0000u : word << 16)
                          : From == FROM_FLOAT16  ? from_float16(bits)
                                                  : bits & 0xff ? 1.0f : 0.0f;
          acc[plane * COUNT + n] = function(acc[plane * COUNT + n], b);
        }
      }
    }
  }

  // Any op, with its other operands in float32 planes. A long op is done in turns that rotate the
  // accumulator, since repeating its code E times would make the machine slow to build.
  template <int Arity, bool IsLong, int LongTurn = 8, class Function>
  __device__ void map_planes(unsigned second, unsigned third, Function function) {
    constexpr int TURN = IsLong && E > LongTurn ? LongTurn : E;
    char *b = planes + second % IS_SPREAD, *c = planes + third % IS_SPREAD;
    const int b_step = second & IS_SPREAD ? 0 : PLANE, c_step = third & IS_SPREAD ? 0 : PLANE;
#pragma unroll 1
    for (int turn = 0; turn < E / TURN; ++turn) {
      float done[TURN];
      FOR_EACH(plane, TURN / 4) {
        const float4 bs = Arity > 1 ? as<float4>(b) : float4{}, cs = Arity > 2 ? as<float4>(c) : float4{};
        done[4 * plane] = function(acc[4 * plane], bs.x, cs.x);
        done[4 * plane + 1] = function(acc[4 * plane + 1], bs.y, cs.y);
        done[4 * plane + 2] = function(acc[4 * plane + 2], bs.z, cs.z);
        done[4 * plane + 3] = function(acc[4 * plane + 3], bs.w, cs.w);
        b += b_step, c += c_step;
      }
      rotate(acc, done);
    }
  }

  // Adds this thread's elements to a running total: one number, or in column mode E of them.
  template <class Combine>
  __device__ void fold(unsigned place, unsigned, float identity, Combine combine) {
    if (k.mode == MODE_COLUMN) {
      // A lane beyond the row is never stored, so only a thread beyond the loop must be left out.
      FOR_EACH(plane, E / 4) {
        float4& total = as<float4>(planes + place + plane * PLANE);
        const float4 old = is_first_round() ? float4{identity, identity, identity, identity} : total;
        const float* mine = acc + 4 * plane;
        total = remaining ? float4{combine(old.x, mine[0]), combine(old.y, mine[1]),
                                   combine(old.z, mine[2]), combine(old.w, mine[3])} : old;
      }
      return;
    }
    const Lanes mine = lanes();
    float parts[4];
    if (mine.has(E - 1)) {
      FOR_EACH(e, E) parts[e % 4] = e < 4 ? acc[e] : combine(parts[e % 4], acc[e]);
    } else {
      const int period = mine.vector * mine.threads, whole = remaining / period;
      const int count = whole * mine.vector + min(remaining - whole * period, mine.vector);
      FOR_EACH(e, 4) parts[e] = identity;
      FOR_EACH(e, E) parts[e % 4] = e < count ? combine(parts[e % 4], acc[e]) : parts[e % 4];
    }
    const float part = combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
    float& total = as<float>(narrows + place);
    total = combine(is_first_round() ? identity : total, part);
  }

  template <class Combine>
  __device__ void fold(unsigned place, unsigned source, Int identity, Combine combine) {
    const bool by_row = k.mode == MODE_ROW;
#pragma unroll 1
    for (int e = 0; e < E; ++e) {
      Int& total = as<Int>(by_row ? narrows + place : byte_of(planes + place, 8 * e));
      const Int before = is_first_round() && !(by_row && e) ? identity : total;
      total = lanes().has(e) ? combine(before, word(source, e)) : before;
    }
  }

  // Joins the totals of the threads that share a row, or in column mode a column.
  template <class T, class Combine>
  __device__ void finish(unsigned place, Combine combine) {
    if (k.mode == MODE_COLUMN) {
#pragma unroll 1
      for (unsigned half = k.tile_rows / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.y >= half) continue;
        char* other = planes_of(thread() + half * k.tile_lanes) + place;
#pragma unroll 1
        for (int offset = 0; offset < E * sizeof(T) / 16 * PLANE; offset += PLANE) {
          struct alignas(16) Piece { T values[16 / sizeof(T)]; };
          Piece ours = as<Piece>(planes + place + offset), theirs = as<Piece>(other + offset);
          FOR_EACH(n, 16 / sizeof(T)) ours.values[n] = combine(ours.values[n], theirs.values[n]);
          as<Piece>(planes + place + offset) = ours;
        }
      }
      return __syncthreads();
    }
    T value = as<T>(narrows + place);
    const int width = here(k.tile_lanes), group = min(width & -width, 32);
    FOR_EACH(level, 5) {
      const T other = __shfl_xor_sync(~0u, value, 1 << level);
      value = group > 1 << level ? combine(value, other) : value;
    }
    if (width > group) {
      as<T>(planes) = value;
      __syncthreads();
      const unsigned first = threadIdx.y * width;
      value = as<T>(planes_of(first));
#pragma unroll 1
      for (int other = group; other < width; other += group) value = combine(value, as<T>(planes_of(first + other)));
      __syncthreads();
    }
    as<T>(narrows + place) = value;
  }

  __device__ unsigned own_segment() const {
    return k.mode == MODE_ROW ? 0 : blockIdx.x - divide(blockIdx.x, k.by_segments) * unsigned(k.segments);
  }

  __device__ void enter_round() {
    const bool by_row = k.mode == MODE_ROW;
    loop = by_row ? divide(round, k.by_segments) : round * k.tile_rows + threadIdx.y;
    seek(by_row ? round - loop * unsigned(k.segments) : own_segment(), in_rows() && loop < unsigned(k.loops));
  }

  __device__ void leave_loop() {
    round = blockIdx.y, loop = 0;
    seek(own_segment(), in_rows());
  }

  __device__ void load_narrow(char* to, const Operand& operand) {
    const char* from = address_of(operand, item_size(operand.kind));
    if (operand.kind == KIND_POSITION) as<Int>(to) = to_word(float(operand.address + offset_of(operand)));
    else if (!in_rows()) as<Int>(to) = 0;
    else if (operand.kind == KIND_FLOAT32) start_copy<4>(to, from);
    else if (operand.kind == KIND_INT64) start_copy<8>(to, from);
    else as<Int>(to) = read_word(from, operand.kind);
  }

  __device__ void load_positions(char* to, const Operand& operand) {
    const int start = operand.address + offset_of(operand), stride = operand.lane_stride;
    const Lanes mine = lanes();
#pragma unroll 1
    for (int e = 0; e < E; e += 4, to += PLANE)
      as<float4>(to) = {float(start + mine.of(e) * stride), float(start + mine.of(e + 1) * stride),
                        float(start + mine.of(e + 2) * stride), float(start + mine.of(e + 3) * stride)};
  }

  __device__ void run() {
    planes = planes_of(thread());
    narrows = planes + k.narrow_offset - thread() % 32 * 8;
    const unsigned row_block = k.mode == MODE_ROW ? blockIdx.x : divide(blockIdx.x, k.by_segments);
    row = k.mode == MODE_COLUMN ? row_block : row_block * k.tile_rows + threadIdx.y;
    leave_loop();
    FOR_EACH(e, E) acc[e] = 0;

    for (int at = 0;;) {
      const unsigned code = k.steps[at++], argument = code >> 8;
      const auto operand = [&]() -> const Operand& { return k.operands[argument & OPERAND_MASK]; };
      const auto place = [&] { return (argument >> PLACE_SHIFT) * NARROW_PLANE; };
      const auto is_storing = [&] { return !(argument & IS_ONCE && threadIdx.y); };
      switch (code & 255) {
#define X(From) \
  case FETCH + From: map<From>(argument, [](float, float b) { return b; }); break;
        X(FROM_BFLOAT16) X(FROM_FLOAT16) X(FROM_NARROW) X(FROM_CONSTANT) X(FROM_FLOAT32) X(FROM_BOOL)
#undef X
#define Y(NAME, From, expression) \
  case DIRECT_##NAME + From: map<From>(argument, [](float a, float b) { return expression; }); break;
#define X(NAME, expression)                                              \
  Y(NAME, FROM_BFLOAT16, expression) Y(NAME, FROM_FLOAT16, expression)   \
  Y(NAME, FROM_NARROW, expression) Y(NAME, FROM_CONSTANT, expression)
        DVM_DIRECT_OPS(X)
#undef X
#define X(OPCODE, arity, In, Out, is_long, expression)                                          \
  case OPCODE:                                                                                  \
    if constexpr (is_rare(OPCODE)) goto rare_op;        \
    else                                                                                        \
    map_planes<arity, is_long>(argument, arity > 2 ? k.steps[at++] : 0,                         \
                               [](float a, float b, float c) -> float { return expression; });  \
    break;
        DVM_FLOAT_OPS(X)
#undef X
#define X(FOLD, FINISH, T, identity, combine)                                                     \
  case FOLD:                                                                                      \
    fold(argument, sizeof(T) == 8 ? k.steps[at++] : 0, identity, [](T a, T b) { return combine; }); \
    break;                                                                                        \
  case FINISH: finish<T>(argument, [](T a, T b) { return combine; }); break;
        DVM_REDUCTIONS(X)
#undef X
        rare_op: map_planes<2, true, 4>(argument, 0, [&](float a, float b, float) {
          return as_float(unsigned(apply_to_words(code & 255, to_word(a), to_word(b), 0)));
        });
          break;
        case SQUARE: FOR_EACH(e, E) acc[e] *= acc[e]; break;
        case SPREAD: {
          const float value = as_float(unsigned(single(argument >> 1)));
          as<float4>(planes + (argument & 1) * PLANE) = {value, value, value, value};
          break;
        }
        case PUT:
          FOR_EACH(n, E / 4)
            as<float4>(planes + argument + n * PLANE) = {acc[4 * n], acc[4 * n + 1], acc[4 * n + 2], acc[4 * n + 3]};
          break;
        case NARROW_OP: {
          const unsigned first = k.steps[at++], second = k.steps[at++];
          as<Int>(narrows + number_of(first & 0xffff) * NARROW_PLANE) =
              apply_to_words(argument, single(first >> 16), single(second & 0xffff), single(second >> 16));
          break;
        }
        case INT_OP: {
          const unsigned first = k.steps[at++], second = k.steps[at++], result = first & 0xffff;
#pragma unroll 1
          for (int e = 0; e < E && lanes().has(e); ++e)
            write_word(element(result, e), kind_of(result),
                       apply_to_words(argument, word(first >> 16, e), word(second & 0xffff, e), word(second >> 16, e)));
          break;
        }

#define X(Size, V)                                                                                \
  case LOAD_##Size##_BY_##V:                                                                      \
    if (load_runs<V, Size>(planes + place(), operand(), argument & IS_REUSED)) break;             \
    goto strided_load;
        X(1, 4) X(1, 8) X(2, 4) X(2, 8) X(4, 4) X(4, 8)
#undef X
        case STRIDED_LOAD:
        strided_load: load_strided(planes + place(), operand()); break;
        case NARROW_LOAD: load_narrow(narrows + place(), operand()); break;
        case POSITION_LOAD: load_positions(planes + place(), operand()); break;
        case WAIT: wait_for_copies(); break;

#define X(HANDLER, Size, packed)                                                                  \
  case HANDLER:                                                                                   \
    if (is_storing()) store<Size>(operand(), argument & IN_RUNS, acc, [&](int n) { return packed; }); \
    break;
        X(STORE_BFLOAT16, 2, pack_bfloat16(acc[2 * n], acc[2 * n + 1]))
        X(STORE_FLOAT16, 2, pack_float16(acc[2 * n], acc[2 * n + 1]))
        X(STORE_FLOAT32, 4, __float_as_uint(acc[n]))
        X(STORE_BOOL, 1, pack_bools(acc + 4 * n))
#undef X
        case NARROW_STORE:
          if (in_rows() && threadIdx.x == 0)
            write_word(address_of(operand(), item_size(operand().kind)), operand().kind, single(argument >> PLACE_SHIFT));
          break;
        case INT_STORE: {
          const int size = item_size(operand().kind);
          char* address = address_of(operand(), size);
#pragma unroll 1
          for (int e = 0; e < E && lanes().has(e) && is_storing(); ++e)
            write_word(address + lanes().of(e) * operand().lane_stride * size, operand().kind, word(argument >> PLACE_SHIFT, e));
          break;
        }

        // The parts of a split reduction take turns, so that together they read memory in order.
        case OP_LOOP:
          loop_start = at;
          enter_round();
          break;
        case OP_END:
          round += k.splits;
          if (round < unsigned(k.rounds)) at = loop_start, enter_round();
          else leave_loop();
          break;
        case STOP: return;
        default: __builtin_unreachable();
      }
    }
  }
};

extern "C" __global__ void dvm_machine(const __grid_constant__ CudaKernel kernel) {
  Machine machine{{kernel}};
  machine.run();
}
