// Refuses any bytecode that could make a machine touch memory that it was not given.
#include <algorithm>
#include <optional>
#include <stdexcept>

#include "machine.h"

namespace {

constexpr Int MAX_COUNT = (Int(1) << 31) - 1;
constexpr int MAX_REGISTERS = 1024;
constexpr Int MAX_PRODUCT = (Int(1) << 58) - 1;
constexpr Int MAX_TILE = 1 << 20;

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

bool within(Int value, Int low, Int high) { return low <= value && value <= high; }
bool is_power_of_two(int n) { return n > 0 && (n & (n - 1)) == 0; }
Int ceil_div(Int a, Int b) { return (a - 1) / b + 1; }

Int times(Int a, Int b) {
  Int product;
  require(!__builtin_mul_overflow(a, b, &product) && within(product, -MAX_PRODUCT, MAX_PRODUCT),
          "a size overflows");
  return product;
}

Divider divider_for(Int divisor) {
  unsigned shift = 0;
  while ((Int(1) << shift) < divisor) ++shift;
  return {unsigned((((1ull << shift) - divisor) << 32) / divisor + 1), shift};
}

void check_shape(Kernel& k, bool for_cuda) {
  require(within(k.mode, MODE_ELEMENTWISE, MODE_COLUMN), "unknown mode");
  require(within(k.row_rank, 1, k.rank) && k.rank <= MAX_AXES, "bad number of axes");
  require(k.mode != MODE_ELEMENTWISE || k.rank == k.row_rank, "a reduced axis without a reduction");
  require(k.lanes >= 1 && k.tile_lanes >= 1 && k.tile_rows >= 1 && k.grain >= 1, "an empty tile");
  require(within(k.splits, 1, for_cuda ? 65535 : MAX_COUNT), "bad number of splits");
  const Int tile = Int(k.tile_lanes) * k.tile_rows;
  if (for_cuda) {
    require(k.elements >= 4 && is_power_of_two(k.elements) && tile <= 1024, "bad block");
    require((k.vector == 1 || k.vector == 4 || k.vector == 8) && k.vector <= k.elements,
            "bad vector");
    require(k.mode != MODE_ROW || tile % 32 == 0, "a row reduction needs whole warps");
    require(k.mode != MODE_COLUMN || is_power_of_two(k.tile_rows), "bad column block");
  } else {
    require(k.elements == 1 && tile <= MAX_TILE, "bad tile");
  }

  k.rows = k.loops = 1;
  for (int axis = 0; axis < k.rank; ++axis) {
    require(within(k.sizes[axis], 1, MAX_COUNT), "bad axis size");
    Int& points = axis < k.row_rank ? k.rows : k.loops;
    points *= k.sizes[axis];
    require(points <= MAX_COUNT, "too many rows");
    k.by_size[axis] = divider_for(k.sizes[axis]);
  }
  times(times(k.rows, k.loops), k.lanes);
  k.segments = ceil_div(k.lanes, Int(k.tile_lanes) * k.elements);
  require(k.segments <= MAX_COUNT, "too many tiles");
  k.by_segments = divider_for(k.segments);
  if (k.mode == MODE_COLUMN) {
    // A CPU tile stays within one axis; a CUDA block does not.
    const Int height = for_cuda || k.rank == k.row_rank ? k.loops : k.sizes[k.row_rank];
    k.rounds = k.loops / height * ceil_div(height, k.tile_rows);
  } else {
    k.rounds = k.mode == MODE_ROW ? k.segments * k.loops : 1;
  }
  require(k.rounds <= MAX_COUNT && (!for_cuda || count_tiles(k, true) <= MAX_COUNT),
          "too many tiles");
  require(k.splits <= k.rounds, "more parts than rounds");
}

void check_operands(const Kernel& k, const std::vector<Int>& extents) {
  require(within(k.operand_count, 0, MAX_OPERANDS), "too many operands");
  for (int n = 0; n < k.operand_count; ++n) {
    const Operand& operand = k.operands[n];
    require(is_dtype(operand.kind) || operand.kind == KIND_POSITION, "unknown dtype");
    require(within(operand.address, 0, MAX_PRODUCT), "a bad offset");
    Int first = operand.address, last = first;
    const auto reach = [&](Int size, Int stride) {
      times(size, stride);
      (stride < 0 ? first : last) += (size - 1) * stride;
    };
    reach(k.lanes, operand.lane_stride);
    reach(k.splits, operand.split_stride);
    for (int axis = 0; axis < k.rank; ++axis) reach(k.sizes[axis], operand.strides[axis]);
    if (operand.index) {
      require(operand.index < k.operand_count && operand.kind != KIND_POSITION, "no such index");
      const Operand& index = k.operands[operand.index];
      require((index.kind == KIND_INT32 || index.kind == KIND_INT64) && !index.index &&
                  operand.index_size >= 1 && operand.index_stride >= 0,
              "a bad index");
      reach(operand.index_size, operand.index_stride);
    }
    require(first >= 0, "an operand is out of bounds");
    if (operand.kind == KIND_POSITION) continue;
    require(within(operand.buffer, 0, Int(extents.size()) - 1), "unknown buffer");
    require(last < extents[operand.buffer] / item_size(operand.kind),
            "an operand is out of bounds");
  }
}

// Follows the type of every register through the code. The CPU machine keeps pointers into
// tensors in its registers, so reading one as a wider type, or from a later tile, is not safe.
class CodeChecker {
 public:
  CodeChecker(const Kernel& kernel, bool for_cuda) : k(kernel), for_cuda(for_cuda) {
    require(within(k.registers, 0, MAX_REGISTERS) && within(k.narrow_registers, 0, MAX_REGISTERS),
            "too many registers");
    require(within(k.constant_count, 0, MAX_CONSTANTS), "too many constants");
    require(within(k.instruction_count, 1, MAX_INSTRUCTIONS), "bad number of instructions");
    for (int n = 0; n < k.constant_count; ++n)
      require(k.constant_types[n] < TYPE_COUNT, "unknown type of constant");
    wide.resize(k.registers);
    narrow.resize(k.narrow_registers);
    looped = std::any_of(k.code, k.code + k.instruction_count,
                         [](const Instruction& in) { return in.opcode == OP_LOOP; });
    require(looped || (k.rounds == 1 && k.mode != MODE_COLUMN), "a loop is missing");
    require(!looped || k.mode != MODE_ELEMENTWISE, "a loop without a reduction");
  }

  void run() {
    for (int at = 0; at < k.instruction_count; ++at) check(at);
    require(loop_start < 0, "a loop never ends");
  }

 private:
  static constexpr Type FLOAT = TYPE_FLOAT32;
  struct State {
    std::optional<Type> type;
    bool is_total = false;  // written by a fold, and not yet finished
    int written_at = -1;
    int read_in_loop_at = -1;
  };

  const Kernel& k;
  const bool for_cuda;
  bool looped;
  int loop_start = -1;
  std::vector<State> wide, narrow;
  State accumulator;

  State& state(unsigned reg, Type type, bool narrow_only, bool takes_accumulator) {
    const int kind = kind_of(reg), number = number_of(reg);
    if (kind == KIND_NARROW) {
      require(for_cuda && number < k.narrow_registers, "no such register");
      return narrow[number];
    }
    require(!narrow_only, "a wide register in a narrow instruction");
    if (kind == KIND_ACCUMULATOR) {
      require(for_cuda && takes_accumulator, "misplaced accumulator");
      return accumulator;
    }
    require(is_dtype(kind) && type_of(kind) == type, "bad register kind");
    const int units = for_cuda ? ceil_div(item_size(kind) * k.elements, 16) : 1;
    require(number + units <= k.registers, "no such register");
    return wide[number];
  }

  void read(const Instruction& in, unsigned reg, Type type, bool takes_accumulator) {
    if (kind_of(reg) == KIND_CONSTANT) {
      require(number_of(reg) < k.constant_count, "no such constant");
      require(k.constant_types[number_of(reg)] == type, "wrong constant type");
      return;
    }
    State& source = state(reg, type, in.flags & FLAG_NARROW, takes_accumulator);
    require(source.type == type && !source.is_total, "a register is unset or has the wrong type");
    if (source.written_at < loop_start) source.read_in_loop_at = loop_start;
  }

  void write(int at, Type type, bool takes_accumulator, bool is_total = false) {
    const Instruction& in = k.code[at];
    const bool is_narrow = is_total ? for_cuda && k.mode == MODE_ROW : in.flags & FLAG_NARROW;
    require((kind_of(in.result) == KIND_NARROW) == is_narrow, "a result of the wrong width");
    require(in.opcode == OP_LOAD || is_narrow || kind_of(in.result) == KIND_ACCUMULATOR ||
                kind_of(in.result) == kind_for(type),
            "bad result kind");
    State& result = state(in.result, type, false, takes_accumulator);
    require(loop_start < 0 || (result.read_in_loop_at != loop_start && !result.is_total),
            "a loop overwrites what its next round needs");
    require(loop_start < 0 || !is_total || result.written_at < loop_start,
            "a total is overwritten");
    result = {type, is_total, at};
    if (takes_accumulator) accumulator = {FLOAT, false, at};
  }

  const Operand& operand_of(const Instruction& in) {
    require(in.b < k.operand_count, "no such operand");
    const Operand& operand = k.operands[in.b];
    require(!(in.flags & FLAG_NARROW) || k.mode == MODE_ROW, "a narrow access without rows");
    return operand;
  }

  void check_is_narrow(const Operand& operand) const {
    require(k.mode != MODE_ROW || operand.lane_stride == 0, "a wide load outside the loop");
    for (int axis = k.row_rank; axis < k.rank; ++axis)
      require(operand.strides[axis] == 0, "a wide load outside the loop");
  }

  void check(int at) {
    const Instruction& in = k.code[at];
    require(for_cuda || !(in.flags & FLAG_NARROW), "a narrow instruction on the CPU");
    if (in.flags & FLAG_ACROSS) return check_across(at);
    const bool is_wide = !(in.flags & FLAG_NARROW), takes_factors = !for_cuda || k.mode == MODE_ROW;
    switch (in.opcode) {
      case OP_LOAD: {
        const Operand& operand = operand_of(in);
        if (looped && loop_start < 0) {
          check_is_narrow(operand);
          if (operand.index) check_is_narrow(k.operands[operand.index]);
        }
        const int raw = operand.kind == KIND_POSITION ? KIND_FLOAT32 : operand.kind;
        require(!for_cuda || !is_wide || kind_of(in.result) == raw, "a load changes the dtype");
        return write(at, type_of(operand.kind), false);
      }
      case OP_STORE: {
        const Operand& operand = operand_of(in);
        require(operand.kind != KIND_POSITION && !is_reading(operand.kind), "a store to no buffer");
        require(!operand.index || k.mode == MODE_ELEMENTWISE, "a scatter in a reduction");
        read(in, in.a, type_of(operand.kind), is_wide && type_of(operand.kind) == FLOAT);
        if (is_wide && type_of(operand.kind) == FLOAT) accumulator = {FLOAT, false, at};
        return;
      }
      case OP_LOOP:
        require(loop_start < 0, "nested loops");
        loop_start = at;
        accumulator = {};
        return;
      case OP_END:
        require(loop_start >= 0, "an end without a loop");
        for (State& reg : wide)
          if (reg.written_at > loop_start && !reg.is_total) reg = {};
        loop_start = -1;
        return;
#define X(FOLD, FINISH, T, identity, combine)                                                \
  case FOLD:                                                                                 \
    require(k.mode != MODE_ELEMENTWISE && looped == (loop_start >= 0) && is_wide,            \
            "a misplaced fold");                                                             \
    require(!in.b || (FOLD == OP_FOLD_SUM_F && takes_factors), "too many sources");          \
    require(in.result != in.a && in.result != in.b, "a total is its own term");              \
    if (in.b) read(in, in.b, FLOAT, false);                                                  \
    read(in, in.a, TypeOf<T>::value, TypeOf<T>::value == FLOAT);                             \
    if (TypeOf<T>::value == FLOAT) accumulator = {FLOAT, false, at};                         \
    return write(at, TypeOf<T>::value, false, true);                                         \
  case FINISH: {                                                                             \
    State& total = state(in.result, TypeOf<T>::value, false, false);                         \
    require(loop_start < 0 && total.is_total && total.type == TypeOf<T>::value, "no total"); \
    total.is_total = false;                                                                  \
    return;                                                                                  \
  }
        DVM_REDUCTIONS(X)
#undef X
#define X(OPCODE, arity, In, Out, ...) \
  case OPCODE: return check_elementwise(at, arity, TypeOf<In>::value, TypeOf<Out>::value);
        DVM_OPS(X)
#undef X
      default: require(false, "unknown opcode");
    }
  }

  void check_across(int at) {
    const bool holds_rows = k.mode == MODE_COLUMN && k.segments == 1 && loop_start >= 0;
    require(for_cuda && holds_rows && k.tile_lanes * k.tile_rows % 32 == 0 &&
                k.code[at].opcode == OP_FOLD_SUM_F && k.code[at].flags == FLAG_ACROSS,
            "a misplaced sum across the lanes");
    check_elementwise(at, 1, FLOAT, FLOAT);
  }

  void check_elementwise(int at, int arity, Type input, Type output) {
    const Instruction& in = k.code[at];
    const bool accumulates = input == FLOAT && output == FLOAT && !(in.flags & FLAG_NARROW);
    require(bool(in.flags & FLAG_WORDS) == (input != FLOAT || output != FLOAT),
            "a wrong type flag");
    const unsigned sources[] = {in.a, in.b, in.c};
    for (int n = 0; n < 3; ++n) {
      if (n < arity) read(in, sources[n], input, accumulates && (n == 0 || sources[n] == in.a));
      else require(sources[n] == 0, "too many sources");
    }
    write(at, output, accumulates);
  }
};

}  // namespace

Int count_tiles(const Kernel& k, bool for_cuda) {
  if (k.mode == MODE_COLUMN) return k.rows * k.segments;
  const Int height = for_cuda ? k.rows : k.sizes[0];
  return k.rows / height * ceil_div(height, k.tile_rows) * (k.mode == MODE_ROW ? 1 : k.segments);
}

std::string prepare(Kernel& kernel, bool for_cuda, const std::vector<Int>& extents) {
  try {
    check_shape(kernel, for_cuda);
    check_operands(kernel, extents);
    CodeChecker(kernel, for_cuda).run();
    if (CudaKernel decoded; for_cuda) decode_for_cuda(kernel, decoded);
  } catch (const std::invalid_argument& problem) {
    return problem.what();
  }
  return "";
}
