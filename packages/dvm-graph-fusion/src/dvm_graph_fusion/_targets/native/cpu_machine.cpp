// The CPU machine: three-address code, where one instruction covers a whole tile.
// Built once for each instruction set; DVM_MACHINE names the build.
#include <dlfcn.h>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "machine.h"

namespace {

DVM_INLINE Int least(Int a, Int b) { return a < b ? a : b; }

#include "cpu_vector.h"
#include "cpu_math.h"
#include "cpu_memory.h"
#include "cpu_prefetch.h"

template <class T>
DVM_INLINE void fill(T* to, int count, T value) {
  for (int n = 0; n < count; ++n) to[n] = value;
}

thread_local Fault fault;
// The last kind wins, so the error does not depend on the order of the work.
void note(Fault found) { fault = found > fault ? found : fault; }
Int division_by_zero(Int) { return note(FAULT_DIVISION), 0; }
Int index_out_of_bounds() { return note(FAULT_INDEX), 0; }

#include "functions.h"

// A tile of values: rows of whole vectors. A stride of zero repeats one row, or one vector that
// holds a single value, so that a broadcast costs nothing and work on it is done once.
struct Register {
  const void* data;
  Int row_stride;
  int step;  // from one vector to the next: WIDTH or 0

  template <class T>
  const T* row(int number) const {
    return static_cast<const T*>(data) + number * row_stride;
  }
};

#include "cpu_folds.h"

// Each thread keeps one block of memory for its registers.
struct Scratch {
  char* data = nullptr;
  size_t size = 0;
  ~Scratch() { free(data); }

  char* reserve(size_t wanted) {
    if (wanted > size) {
      free(data);
      size = (wanted + 4095) / 4096 * 4096;
      data = static_cast<char*>(aligned_alloc(4096, size));
      if (data) __builtin_memset(data, 0, size);
      else size = 0;
    }
    return data;
  }
};
thread_local Scratch scratch;

// Takes the lowest digit off a number.
Int take(Int& number, Int size) {
  if (size == 1) return 0;
  if (number < size) return std::exchange(number, 0);
  const Int digit = number % size;
  number /= size;
  return digit;
}

class Machine {
 public:
  explicit Machine(const Kernel& kernel) : k(kernel), pitch((k.tile_lanes + 15) / 16 * 16) {
    // The gap keeps a load from looking like a recent store to the same offset in another page.
    slot_bytes = sizeof(Int) * pitch * k.tile_rows + 13 * LINE;
    const size_t table_bytes = (k.registers * sizeof(Register) + 63) / 64 * 64;
    char* memory =
        scratch.reserve(table_bytes + (k.registers + 1) * slot_bytes);  // one for offsets
    registers = reinterpret_cast<Register*>(memory);
    slots = memory ? memory + table_bytes : nullptr;
    for (int n = 0; n < k.constant_count; ++n) {
      with_dtype(kind_for(Type(k.constant_types[n])), [&](auto dtype) {
        using Held = typename decltype(dtype)::Held;
        for (int lane = 0; lane < WIDTH; ++lane)
          reinterpret_cast<Held*>(constant_lanes[n])[lane] = from_word<Held>(k.constants[n]);
      });
      constants[n] = {constant_lanes[n], 0, 0};
    }
  }

  bool has_memory() const { return slots; }

  void run_tile(Int tile) {
    split = k.splits > 1 ? take(tile, k.splits) : 0;
    if (k.mode != MODE_ROW) seek_segment(take(tile, k.segments));
    rows = 1;
    if (prefetches) prefetcher.start_tile();
    seek(tile, 0, k.row_rank, k.mode != MODE_COLUMN);
    leave_loop();

    const Int first_round = k.rounds * split / k.splits,
              end_round = k.rounds * (split + 1) / k.splits;
    Int round = 0;
    const Instruction *loop = nullptr, *end = k.code + k.instruction_count;
    for (const Instruction* in = k.code; in < end; ++in) {
      switch (in->opcode) {
        case OP_LOAD: load(*in); break;
        case OP_STORE: store(*in); break;
        case OP_LOOP:
          loop = in;
          enter_round(round = first_round);
          break;
        case OP_END:
          if (++round < end_round) {
            in = loop;
            if (prefetches) prefetcher.start_tile();
            enter_round(round);
            is_first_round = false;
          } else {
            leave_loop();
          }
          break;
#define X(FOLD, FINISH, T, identity, combine)                                            \
  case FOLD: in += fold(in, T(identity), [](auto a, auto b) { return combine; }); break; \
  case FINISH: finish<T>(*in, [](auto a, auto b) { return combine; }); break;
          DVM_REDUCTIONS(X)
#undef X
#define X(OPCODE, arity, T, Out, expression, is_long)                                    \
  case OPCODE:                                                                           \
    in += map_vectors<arity, T, is_long>(in, [](Vector<T> a, Vector<T> b, Vector<T> c) { \
      return result_of<OPCODE, Vector<T>>(expression);                                   \
    });                                                                                  \
    break;
          DVM_VECTOR_OPS(X)
#undef X
#define X(OPCODE, arity, In, Out, expression, is_long)                             \
  case OPCODE:                                                                     \
    map_scalars<arity, In, Out, is_long>(                                          \
        *in, [](In a, In b, In c) { return result_of<OPCODE, Out>(expression); }); \
    break;
          DVM_SCALAR_OPS(X)
#undef X
      }
    }
  }

 private:
  const Kernel& k;
  const Int pitch;
  size_t slot_bytes;
  char* slots;
  Register* registers;
  Register constants[MAX_CONSTANTS];
  alignas(64) Int constant_lanes[MAX_CONSTANTS][WIDTH];

  // The current tile.
  Int split, first_lane, position[MAX_AXES];
  int rows, lanes;
  bool is_first_round;

  const bool prefetches = is_worth_prefetching(k);
  Prefetcher prefetcher;

  const bool sums_are_long = has_long_sums(k);

  void seek_segment(Int segment) {
    first_lane = segment * k.tile_lanes;
    lanes = least(k.tile_lanes, k.lanes - first_lane);
  }

  void seek(Int number, int axis, int end_axis, bool is_tiled) {
    if (is_tiled && axis < end_axis) {
      position[axis] = take(number, (k.sizes[axis] - 1) / k.tile_rows + 1) * k.tile_rows;
      rows = least(k.tile_rows, k.sizes[axis] - position[axis]);
      ++axis;
    }
    for (; axis < end_axis; ++axis) position[axis] = take(number, k.sizes[axis]);
  }

  void enter_round(Int round) {
    if (k.mode == MODE_ROW) seek_segment(take(round, k.segments));
    seek(round, k.row_rank, k.rank, k.mode == MODE_COLUMN);
  }

  void leave_loop() {
    if (k.mode == MODE_ROW) seek_segment(0);
    if (k.mode == MODE_COLUMN) rows = 1;
    for (int axis = k.row_rank; axis < k.rank; ++axis) position[axis] = 0;
    is_first_round = true;
  }

  const Register& source(unsigned reg) const {
    return (kind_of(reg) == KIND_CONSTANT ? constants : registers)[number_of(reg)];
  }

  template <class T>
  T* slot(unsigned reg) const {
    return reinterpret_cast<T*>(slots + number_of(reg) * slot_bytes);
  }

  // The current tile of an operand. A position has no memory, so this returns an offset.
  Int offset_of(const Operand& operand) const {
    Int offset = first_lane * operand.lane_stride + split * operand.split_stride;
    for (int axis = 0; axis < k.rank; ++axis) offset += position[axis] * operand.strides[axis];
    return offset;
  }

  Int row_stride_of(const Operand& operand) const {
    return rows > 1 ? operand.strides[k.mode == MODE_COLUMN ? k.row_rank : 0] : 0;
  }

  template <class T>
  Grid<T> tile_of(const Operand& operand) const {
    T* start = reinterpret_cast<T*>(operand.address) + offset_of(operand);
    return {start, row_stride_of(operand), operand.lane_stride};
  }

  void load(const Instruction& in) {
    const Operand& operand = k.operands[in.b];
    Register& result = registers[number_of(in.result)];
    if (operand.kind == KIND_POSITION) {
      const Int start = operand.address + offset_of(operand), row_stride = row_stride_of(operand);
      float* to = slot<float>(in.result);
      const int stride = operand.lane_stride, count = stride ? lanes : WIDTH;
      for (int row = 0; row < (row_stride ? rows : 1); ++row) {
        Whole positions = int(start + row * row_stride) + lane_numbers() * stride;
        for (int lane = 0; lane < count; lane += WIDTH, positions += WIDTH * stride)
          put(to + row * pitch + lane, __builtin_convertvector(positions, Real));
      }
      result = {to, row_stride ? pitch : 0, operand.lane_stride ? WIDTH : 0};
      return;
    }
    with_dtype(operand.kind, [&](auto dtype) {
      using Dtype = decltype(dtype);
      using Held = typename Dtype::Held;
      const auto from = tile_of<const typename Dtype::Stored>(operand);
      if (operand.index) {
        result = load_indexed<Dtype>(operand, from, slot<Held>(in.result));
        return;
      }
      if (from.lane_stride == 1) plan_prefetch(operand, from);
      if (std::is_same_v<typename Dtype::Stored, Held> && from.lane_stride == 1 &&
          lanes % WIDTH == 0) {
        result = {from.data, from.row_stride, WIDTH};
        return;
      }
      Held* to = slot<Held>(in.result);
      const int distinct_rows = from.row_stride ? rows : 1;
      const Int row_stride = !from.row_stride ? 0 : from.lane_stride ? padded_lanes() : WIDTH;
      if (from.lane_stride) {
        gather<Dtype>(from, {to, row_stride, 1}, distinct_rows, lanes);
      } else {
        for (int row = 0; row < distinct_rows; ++row) {
          const Held value = Dtype::widen(from.at(row, 0));
          for (int lane = 0; lane < WIDTH; ++lane) to[row * WIDTH + lane] = value;
        }
      }
      result = {to, row_stride, from.lane_stride ? WIDTH : 0};
    });
  }

  // What an operand's index adds in one row of the tile. It is `outside` for one out of range.
  __attribute__((noinline)) Offsets offsets_of(const Operand& operand, int row, Int outside) const {
    const Operand& index = k.operands[operand.index];
    const Offsets offsets{reinterpret_cast<Int*>(slots + k.registers * slot_bytes),
                          index.lane_stride != 0};
    const auto read = [&](auto places) {
      if (!read_offsets(&places.at(row, 0), places.lane_stride, offsets.vary ? lanes : 1, operand,
                        outside, offsets.data))
        note(FAULT_LOOKUP);
    };
    if (row && !row_stride_of(index)) return offsets;
    if (index.kind == KIND_INT32) read(tile_of<const int>(index));
    else read(tile_of<const Int>(index));
    return offsets;
  }

  template <class Dtype>
  __attribute__((noinline)) Register load_indexed(const Operand& operand,
                                                  Grid<const typename Dtype::Stored> from,
                                                  typename Dtype::Held* to) {
    const int row_stride = padded_lanes();
    const bool lanes_differ = operand.lane_stride || k.operands[operand.index].lane_stride;
    for (int row = 0; row < rows; ++row) {
      const Offsets offsets = offsets_of(operand, row, 0);
      auto* target = to + row * row_stride;
      if (lanes_differ)
        gather_row<Dtype>(&from.at(row, 0), from.lane_stride, offsets, target, lanes);
      else fill(target, WIDTH, Dtype::widen((&from.at(row, 0))[offsets.data[0]]));
    }
    return {to, rows > 1 ? row_stride : 0, lanes_differ ? WIDTH : 0};
  }

  template <class T>
  void plan_prefetch(const Operand& operand, Grid<const T> tile) {
    const bool is_dense = rows == 1 || tile.row_stride == lanes;
    const bool moves_on =
        k.segments > 1 || operand.strides[k.mode == MODE_COLUMN ? k.row_rank : 0] == lanes;
    if (!prefetches || !is_dense || !moves_on) return;
    const uintptr_t bytes = sizeof(T) * rows * lanes;
    prefetcher.want(uintptr_t(tile.data) + TILES_AHEAD * bytes, bytes);
  }

  __attribute__((always_inline)) Lines lines_for(int step, int row_count) {
    return prefetches && step ? prefetcher.take(sizeof(float) * lanes * row_count) : Lines{};
  }

  void store(const Instruction& in) {
    const Operand& operand = k.operands[in.b];
    const Register& value = source(in.a);
    const int distinct_lanes = in.flags & FLAG_ONCE && k.mode == MODE_ROW ? 1 : lanes;
    with_stored_dtype(operand.kind, [&](auto dtype) {
      using Dtype = decltype(dtype);
      const Grid<const typename Dtype::Held> from{value.row<typename Dtype::Held>(0),
                                                  value.row_stride, value.step / WIDTH};
      const auto to = tile_of<typename Dtype::Stored>(operand);
      if (!operand.index) return scatter<Dtype>(from, to, rows, distinct_lanes);
      for (int row = 0; row < rows; ++row)
        scatter_row<Dtype>({&from.at(row, 0), 0, from.lane_stride}, offsets_of(operand, row, -1),
                           {&to.at(row, 0), 0, to.lane_stride}, lanes);
    });
  }

  int padded_lanes() const { return (lanes + WIDTH - 1) / WIDTH * WIDTH; }

  // The operands of an elementwise instruction, and the part of the tile that differs.
  struct Work {
    Register a, b, c;
    int rows, lanes;
    Register result;
  };

  template <int Arity>
  __attribute__((always_inline)) Work work_of(const Instruction& in) const {
    const Register a = source(in.a), b = Arity > 1 ? source(in.b) : a,
                   c = Arity > 2 ? source(in.c) : a;
    const int step = a.step | b.step | c.step;
    const bool rows_differ = a.row_stride | b.row_stride | c.row_stride;
    const Int row_stride = !rows_differ ? 0 : step ? padded_lanes() : WIDTH;
    return {a,
            b,
            c,
            rows_differ ? rows : 1,
            step ? lanes : WIDTH,
            {slot<char>(in.result), row_stride, step}};
  }

  // Returns 1 if it did the work of the next instruction too: a store that it can write into.
  template <int Arity, class T, bool IsLong, class Function>
  __attribute__((noinline)) int map_vectors(const Instruction* in, Function function) {
    constexpr int VECTORS = sizeof(T) / sizeof(float);  // that WIDTH values fill
    Work work = work_of<Arity>(*in);
    const Instruction* next = in + 1;
    bool stores = next < k.code + k.instruction_count && next->opcode == OP_STORE &&
                  next->a == in->result && work.result.step && work.rows == rows &&
                  lanes % WIDTH == 0;
    stores = stores && k.operands[next->b].kind == kind_for(TypeOf<T>::value) &&
             k.operands[next->b].lane_stride == 1 && !k.operands[next->b].index;
    if (stores) {
      const Grid<T> to = tile_of<T>(k.operands[next->b]);
      work.result = {to.data, to.row_stride, WIDTH};
    }
    Lines lines = lines_for(work.result.step, work.rows * VECTORS);
    for (int row = 0; row < work.rows; ++row) {
      const T *a = work.a.row<T>(row), *b = work.b.row<T>(row), *c = work.c.row<T>(row);
      T* out = const_cast<T*>(work.result.row<T>(row));
      const T* end = out + work.lanes;
      const auto advance = [&]() __attribute__((always_inline)) {
        for (int n = 0; n < WIDTH; n += WIDTH / VECTORS)
          put(out + n, function(get(a + n), get(b + n), get(c + n)));
        a += work.a.step, b += work.b.step, c += work.c.step, out += WIDTH;
      };
      for (; out < end && (IsLong || lines.next < lines.end); advance())
        lines.ask_for_vectors(VECTORS);
      if constexpr (!IsLong) {
#pragma GCC unroll 4
        while (out < end) advance();
      }
    }
    registers[number_of(in->result)] = work.result;
    return stores;
  }

  // A long op stops at the last real lane, since dividing the padding could raise a false fault.
  template <int Arity, class In, class Out, bool IsLong, class Function>
  __attribute__((noinline)) void map_scalars(const Instruction& in, Function function) {
    const Work work = work_of<Arity>(in);
    for (int row = 0; row < work.rows; ++row) {
      const In *a = work.a.row<In>(row), *b = work.b.row<In>(row), *c = work.c.row<In>(row);
      Out* out = const_cast<Out*>(work.result.row<Out>(row));
      if (!work.result.step) {
        fill(out, WIDTH, function(*a, *b, *c));
        continue;
      }
      for (int done = 0; done < work.lanes; done += WIDTH) {
        if constexpr (IsLong) {
          const int count = least(WIDTH, work.lanes - done);
#pragma GCC unroll 1
          for (int n = 0; n < count; ++n) out[done + n] = function(a[n], b[n], c[n]);
        } else {
#pragma GCC ivdep
          for (int n = 0; n < WIDTH; ++n) out[done + n] = function(a[n], b[n], c[n]);
        }
        a += work.a.step, b += work.b.step, c += work.c.step;
      }
    }
    registers[number_of(in.result)] = work.result;
  }

  int count_of_totals() const { return k.mode == MODE_ROW ? rows * WIDTH : padded_lanes(); }

  // A fold's running totals, which its first round starts.
  template <class T>
  __attribute__((always_inline)) T* totals_of(const Instruction& in, T identity) {
    T* totals = slot<T>(in.result);
    const bool by_row = k.mode == MODE_ROW;
    if (is_first_round) fill(totals, count_of_totals(), identity);
    registers[number_of(in.result)] =
        by_row ? Register{totals, WIDTH, 0} : Register{totals, 0, WIDTH};
    return totals;
  }

  __attribute__((always_inline)) Totals float_totals_of(const Instruction& in, float identity) {
    float* values = totals_of(in, identity);
    if (in.opcode != OP_FOLD_SUM_F || !sums_are_long) return {values, nullptr};
    float* lost = values + pitch * k.tile_rows;  // a slot has room for twice its floats
    if (is_first_round) fill(lost, count_of_totals(), 0.0f);
    return {values, lost};
  }

  // Of integers or doubles.
  template <class T, class Combine, class = std::enable_if_t<sizeof(T) == 8>>
  __attribute__((noinline)) int fold(const Instruction* in, T identity, Combine combine) {
    const Register value = source(in->a);
    T* totals = totals_of(*in, identity);
    for (int row = 0; row < rows; ++row) {
      if (k.mode == MODE_COLUMN) {
        fold_words(value.row<T>(row), value.step, lanes, totals, WIDTH, combine);
        continue;
      }
      T parts[WIDTH];
      fill(parts, WIDTH, identity);
      fold_words(value.row<T>(row), value.step, lanes, parts, 0, combine);
      fold_words(parts, 0, WIDTH, totals + row * WIDTH, 0, combine);
    }
    return 0;
  }

  // A sum with a second source adds up their products. Returns 1 if it did the work of the next
  // instruction too: such a sum, of which this one's source is a factor.
  template <class Combine>
  __attribute__((noinline, flatten)) int fold(const Instruction* in, float identity,
                                              Combine combine) {
    const Instruction* next = in + 1;
    const bool pairs = !in->b && next < k.code + k.instruction_count &&
                       next->opcode == OP_FOLD_SUM_F && next->a == in->a && next->b;
    const unsigned factor = pairs ? next->b : in->b;
    const Register a = source(in->a), b = factor ? source(factor) : a;
    FoldedTile tile{a, b, rows, lanes, k.mode == MODE_ROW, lines_for(a.step, rows), {}};
    if (factor) tile.lines_of_b = lines_for(b.step, rows);

    const Totals totals = float_totals_of(*in, identity);
    const auto add = [&](int at, Real part) { totals.add(at, part, combine); };
    if (pairs) {
      const Totals sums = float_totals_of(*next, 0.0f);
      tile.fold(
          Pair{splat(identity), Real{}}, [](Real a, Real b) { return Pair{a, a * b}; },
          [&](Pair a, Pair b) { return Pair{combine(a.first, b.first), a.second + b.second}; },
          [&](int at, Pair part) {
            add(at, part.first);
            sums.add(at, part.second, [](Real a, Real b) { return a + b; });
          });
    } else if (factor) {
      tile.fold(splat(identity), [](Real a, Real b) { return a * b; }, combine, add);
    } else {
      tile.fold(splat(identity), [](Real a, Real) { return a; }, combine, add);
    }
    return pairs;
  }

  template <class T, class Combine>
  __attribute__((noinline)) void finish(const Instruction& in, Combine combine) {
    for (int row = 0; k.mode == MODE_ROW && row < rows; ++row) {
      T* total = slot<T>(in.result) + row * WIDTH;
      if constexpr (std::is_same_v<T, float>) {
        put(total, across_lanes<WIDTH / 2>(get(total), combine, LANES));
      } else {
        for (int lane = 1; lane < WIDTH; ++lane) total[0] = combine(total[0], total[lane]);
        fill(total, WIDTH, total[0]);
      }
    }
    if constexpr (std::is_floating_point_v<T>) {
      T *totals = slot<T>(in.result), *end = totals + count_of_totals();
      for (; totals < end; totals += sizeof(Real) / sizeof(T))
        put(totals, with_standard_nans(get(totals)));
    }
  }
};

#include "cpu_blocks.h"

Fault run(const Kernel& kernel, CpuBuild build, Int first_tile, Int end_tile) {
  if (build.function && !flushes_subnormals())
    return run_build(kernel, build, first_tile, end_tile);
  Machine machine(kernel);
  if (!machine.has_memory()) return FAULT_MEMORY;
  fault = FAULT_NONE;
  for (Int tile = first_tile; tile < end_tile; ++tile) machine.run_tile(tile);
  return fault;
}

}  // namespace

#define DVM_TEXT(name) #name
#define DVM_DEFINE(name)                                                   \
  const CpuMachine name##_machine = {DVM_TEXT(name), link_math,       run, \
                                     form_of,        linked_function, apply_op}
#define DVM_EXPAND(name) DVM_DEFINE(name)
DVM_EXPAND(DVM_MACHINE);
