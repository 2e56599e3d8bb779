// Decodes a verified kernel for the CUDA machine. This happens at each launch, since the fastest
// way to move an operand depends on its address.
#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "machine.h"

namespace {

constexpr int MOST_UNROLLED_ROUNDS = 4, MOST_UNROLLED_STEPS = 160;

[[noreturn]] void unreadable() {
  throw std::invalid_argument("an operand that this op cannot read");
}

Handler fetch_handler(Kind kind) {
#define X(NAME, ...) \
  if (kind == KIND_##NAME) return FETCH_##NAME;
  DVM_FLOAT_DTYPES(X)
  DVM_READINGS(X)
  X(NARROW)
  X(CONSTANT)
#undef X
  unreadable();
}

Handler store_handler(int dtype) {
#define X(NAME) \
  if (dtype == KIND_##NAME) return STORE_##NAME;
  DVM_FLOAT_DTYPES(X)
#undef X
  unreadable();
}

std::optional<Handler> direct_handler(const Instruction& in) {
#define X(NAME, FROM, expression) \
  if (in.opcode == OP_##NAME && kind_of(in.b) == KIND_##FROM) return NAME##_FROM_##FROM;
  DVM_DIRECT_OPS(X)
#undef X
  return {};
}

std::optional<Handler> common_handler(int opcode) {
#define X(NAME, ...) \
  if (opcode == OP_##NAME) return APPLY_##NAME;
  DVM_COMMON_OPS(X)
#undef X
  return {};
}

class Decoder {
 public:
  Decoder(const Kernel& kernel, CudaKernel& decoded) : k(kernel), out(decoded) {}

  int run() {
    static_cast<Frame&>(out) = k;
    out.narrow_offset = (SPREAD_PLANES + k.registers) * PLANE;
    out.warp_bytes = out.narrow_offset + k.narrow_registers * NARROW_PLANE;
    for (int at = 0; at < k.instruction_count; ++at) decode(k.code[at]);
    step(STOP);
    return count;
  }

 private:
  const Kernel& k;
  CudaKernel& out;
  int count = 0;

  void word(unsigned value) {
    if (count == MAX_STEPS) throw std::invalid_argument("too many steps");
    out.steps[count++] = value;
  }
  void step(Handler handler, unsigned argument = 0) { word(handler | argument << 8); }

  // A constant's number, or a register's offset in bytes.
  static unsigned place_of(unsigned reg) {
    const int kind = kind_of(reg), number = number_of(reg);
    if (kind == KIND_CONSTANT) return number;
    return kind == KIND_NARROW ? number * NARROW_PLANE : (SPREAD_PLANES + number) * PLANE;
  }

  static bool is_single(unsigned reg) {
    return kind_of(reg) == KIND_NARROW || kind_of(reg) == KIND_CONSTANT;
  }

  void fetch(unsigned reg) {
    if (kind_of(reg) != KIND_ACCUMULATOR) step(fetch_handler(kind_of(reg)), place_of(reg));
  }

  unsigned as_planes(unsigned reg, int spread_plane) {
    if (kind_of(reg) == KIND_FLOAT32) return place_of(reg);
    if (!is_single(reg)) unreadable();
    step(SPREAD, reg << 1 | spread_plane);
    return spread_plane * PLANE | IS_SPREAD;
  }

  bool moves_in_runs(const Operand& operand) const {
    const int size = item_size(operand.kind), alignment = std::min(16, k.vector * size);
    Int offsets = operand.address | Int(operand.split_stride) * size * (k.splits > 1);
    for (int axis = 0; axis < k.rank; ++axis) offsets |= operand.strides[axis] * size;
    if (operand.index && k.operands[operand.index].lane_stride) return false;
    if (operand.index) offsets |= Int(operand.index_stride) * size;
    return k.vector > 1 && size < 8 && operand.lane_stride == 1 && offsets % alignment == 0;
  }

  void load(const Instruction& in) {
    const Operand& operand = k.operands[in.b];
    unsigned argument = in.b | place_of(in.result) / NARROW_PLANE << PLACE_SHIFT;
    if (in.flags & FLAG_NARROW) {
      step(NARROW_LOAD, argument);
    } else if (operand.kind == KIND_POSITION) {
      step(POSITION_LOAD, argument);
    } else if (operand.index) {
      step(INDEXED_LOAD, argument | (moves_in_runs(operand) ? IN_RUNS : 0));
    } else if (moves_in_runs(operand)) {
      for (int axis = 0; axis < k.rank; ++axis)
        if (k.sizes[axis] > 1 && operand.strides[axis] == 0) argument |= IS_REUSED;
      step(Handler(LOAD_1_BY_4 + item_size(operand.kind) / 2 * 2 + (k.vector == 8)), argument);
    } else {
      step(STRIDED_LOAD, argument);
    }
    if (in.flags & FLAG_WAIT) step(WAIT);
  }

  void store(const Instruction& in) {
    const Operand& operand = k.operands[in.b];
    const unsigned argument = in.b | (in.flags & FLAG_ONCE ? IS_ONCE : 0);
    if (in.flags & FLAG_NARROW) return step(NARROW_STORE, argument | in.a << PLACE_SHIFT);
    if (operand.index) {
      if (type_of(operand.kind) == TYPE_FLOAT32) fetch(in.a);
      return step(INDEXED_STORE, argument | in.a << PLACE_SHIFT);
    }
    if (type_of(operand.kind) != TYPE_FLOAT32)
      return step(WORD_STORE, argument | in.a << PLACE_SHIFT);
    fetch(in.a);
    step(store_handler(operand.kind), argument | (moves_in_runs(operand) ? IN_RUNS : 0));
  }

  void elementwise(const Instruction& in) {
    if (in.flags & (FLAG_NARROW | FLAG_WORDS)) {
      step(in.flags & FLAG_NARROW ? NARROW_OP : WORD_OP, in.opcode);
      word(in.result | unsigned(in.a) << 16);
      return word(in.b | unsigned(in.c) << 16);
    }
    fetch(in.a);
    if (in.flags & FLAG_ACROSS) step(ACROSS);
    else if (in.opcode == OP_MUL_F && in.a == in.b) step(SQUARE);
    else if (in.opcode == OP_DIV_F && is_single(in.b)) step(DIVIDE_BY_SINGLE, in.b);
    else if (const auto direct = direct_handler(in)) step(*direct, place_of(in.b));
    else if (in.opcode != OP_COPY_F) apply_to_planes(in);
    if (kind_of(in.result) != KIND_ACCUMULATOR) step(PUT, place_of(in.result));
  }

  void apply_to_planes(const Instruction& in) {
    const unsigned second = in.b ? as_planes(in.b, 0) : 0, third = in.c ? as_planes(in.c, 1) : 0;
    const auto common = common_handler(in.opcode);
    step(common.value_or(RARE_OP), second);
    if (!common || in.c) word(third);
    if (!common) word(in.opcode);
  }

  void fold(const Instruction& in, Handler handler, Type type) {
    if (type == TYPE_FLOAT32) fetch(in.a);
    if (in.b) {
      if (kind_of(in.b) != KIND_FLOAT32) unreadable();
      step(FOLD_PRODUCTS, place_of(in.result));
      return word(place_of(in.b));
    }
    step(handler, place_of(in.result));
    if (type != TYPE_FLOAT32) word(in.a);
  }

  void decode(const Instruction& in) {
    if (in.flags & FLAG_ACROSS) return elementwise(in);
    switch (in.opcode) {
      case OP_LOAD: return load(in);
      case OP_STORE: return store(in);
      case OP_LOOP: return step(LOOP);
      case OP_END: return step(END);
#define X(FOLD, FINISH, T, identity, combine)              \
  case FOLD: return fold(in, DO_##FOLD, TypeOf<T>::value); \
  case FINISH: return step(DO_##FINISH, place_of(in.result));
        DVM_REDUCTIONS(X)
#undef X
#define X(OPCODE, ...) case OPCODE:
        DVM_OPS(X)
#undef X
        return elementwise(in);
    }
    not_in_table();
  }
};

}  // namespace

int decode_for_cuda(const Kernel& kernel, CudaKernel& decoded) {
  return Decoder(kernel, decoded).run();
}

int specialized_warp_bytes(const Frame& k) {
  // Only what threads exchange at the end of a reduction.
  return k.mode == MODE_COLUMN ? k.elements / 2 * PLANE : k.mode == MODE_ROW ? PLANE : 0;
}

int shared_bytes(const CudaKernel& k) {
  return (k.tile_lanes * k.tile_rows + 31) / 32 * k.warp_bytes;
}

bool can_stack(const Kernel& k) {
  return k.elements == STACK_ELEMENTS && k.tile_lanes * k.tile_rows <= STACK_THREADS &&
         count_tiles(k, true) * k.splits <= 1 << 20;
}

bool add_to_stack(CudaStack& stack, int count, const Kernel& kernel) {
  if (count == MAX_STACKED) return false;
  CudaKernel decoded;
  const unsigned* last_step = decoded.steps + decode_for_cuda(kernel, decoded);
  const char* bytes = reinterpret_cast<const char*>(&decoded);
  auto [blocks, words] = count ? stack.members[count - 1] : CudaStack::Member{};
  for (int place = 0; bytes + 4 * place < reinterpret_cast<const char*>(last_step); ++place) {
    unsigned word;
    std::memcpy(&word, bytes + 4 * place, 4);
    if (!word) continue;
    if (words == MAX_STACK_WORDS) return false;
    stack.places[words] = place;
    stack.words[words++] = word;
  }
  blocks += count_tiles(kernel, true) * kernel.splits;
  stack.members[count] = {blocks, words};
  stack.kernel_offset = std::max(count ? stack.kernel_offset : 0, shared_bytes(decoded));
  return true;
}

std::string specialization(const CudaKernel& k, int step_count, bool for_batch) {
  std::string text = "#define DVM_STEPS ";
  for (int n = 0; n < step_count; ++n) text += std::to_string(k.steps[n]) + "u, ";

  text += "\n#define DVM_INDICES ";
  for (int n = 0; n < k.operand_count; ++n) text += std::to_string(k.operands[n].index) + ", ";

  text += "\n#define DVM_FIXED_FIELDS ";
  const auto fix = [&](const std::string& field, Int value) {
    text += "k." + field + " = " + std::to_string(value) + "; ";
  };
#define X(field) fix(#field, k.field);
  X(mode)
  X(row_rank)
  X(rank)
  X(tile_lanes)
  X(tile_rows)
  X(vector)
  X(narrow_offset)
#undef X
  fix("warp_bytes", specialized_warp_bytes(k));
  if (k.splits == 1) fix("splits", 1);
  // A short loop is unrolled, which makes its addresses constant offsets.
  const bool unrolls = k.splits == 1 && k.rounds > 1 && k.rounds <= MOST_UNROLLED_ROUNDS &&
                       k.rounds * step_count <= MOST_UNROLLED_STEPS;
  if (unrolls && k.mode == MODE_ROW) {
    fix("segments", k.segments);
    fix("loops", k.loops);
    fix("by_segments.magic", k.by_segments.magic);
    fix("by_segments.shift", k.by_segments.shift);
  }
  for (int n = 0; n < k.operand_count; ++n) {
    const std::string operand = "operands[" + std::to_string(n) + "].";
    fix(operand + "kind", k.operands[n].kind);
    fix(operand + "index", k.operands[n].index);
    if (std::abs(k.operands[n].lane_stride) <= 1)
      fix(operand + "lane_stride", k.operands[n].lane_stride);
    if (for_batch)
      text += "k." + operand + "address = kernel.addresses[blockIdx.z * " +
              std::to_string(k.operand_count) + " + " + std::to_string(n) + "]; ";
  }

  const bool whole_rows = (k.mode == MODE_COLUMN ? k.loops : k.rows) % k.tile_rows == 0;
  const bool whole_tiles = whole_rows && k.lanes % (k.tile_lanes * k.elements) == 0;
  text += "\n#define DVM_ROUNDS " + std::to_string(unrolls ? k.rounds : 0);
  bool sums_across = false;
  for (int n = 0; n < step_count; n += words_in(k.steps[n])) sums_across |= k.steps[n] == ACROSS;
  text += "\n#define DVM_PREFETCHES " + std::to_string(sums_across && k.rank == 2);
  text += "\n#define DVM_PLANES(X)";
  for (int n = 0; n < k.warp_bytes / NARROW_PLANE; ++n) text += " X(" + std::to_string(n) + ")";
  return text + "\n#define DVM_THREADS " + std::to_string(k.tile_lanes * k.tile_rows) +
         "\n#define DVM_WHOLE_TILES " + std::to_string(whole_tiles) + "\n#define DVM_WHOLE_RUNS " +
         std::to_string(k.lanes % k.vector == 0) + "\n";
}
