// Decodes a verified kernel for the CUDA machine. This happens at each launch, since the fastest
// way to move an operand depends on its address.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "machine.h"

namespace {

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
  void step(int handler, unsigned argument = 0) { word(handler | argument << 8); }

  static Source source_of(unsigned reg) {
    switch (kind_of(reg)) {
      case KIND_BFLOAT16: return FROM_BFLOAT16;
      case KIND_FLOAT16: return FROM_FLOAT16;
      case KIND_NARROW: return FROM_NARROW;
      case KIND_CONSTANT: return FROM_CONSTANT;
      case KIND_BOOL: return FROM_BOOL;
      default: return FROM_FLOAT32;
    }
  }

  // A constant's number, or a register's offset in bytes.
  static unsigned place_of(unsigned reg) {
    const int kind = kind_of(reg), number = number_of(reg);
    if (kind == KIND_CONSTANT) return number;
    return kind == KIND_NARROW ? number * NARROW_PLANE : (SPREAD_PLANES + number) * PLANE;
  }

  void fetch(unsigned reg) {
    if (kind_of(reg) != KIND_ACCUMULATOR) step(FETCH + source_of(reg), place_of(reg));
  }

  unsigned as_planes(unsigned reg, int spread_plane) {
    if (kind_of(reg) == KIND_FLOAT32) return place_of(reg);
    if (kind_of(reg) != KIND_NARROW && kind_of(reg) != KIND_CONSTANT)
      throw std::invalid_argument("an operand that this op cannot read");
    step(SPREAD, reg << 1 | spread_plane);
    return spread_plane * PLANE | IS_SPREAD;
  }

  bool moves_in_runs(const Operand& operand) const {
    const int size = item_size(operand.kind), alignment = std::min(16, k.vector * size);
    Int offsets = operand.address | operand.split_stride * size * (k.splits > 1);
    for (int axis = 0; axis < k.rank; ++axis) offsets |= operand.strides[axis] * size;
    return k.vector > 1 && size < 8 && operand.lane_stride == 1 && offsets % alignment == 0;
  }

  void load(const Instruction& in) {
    const Operand& operand = k.operands[in.b];
    unsigned argument = in.b | place_of(in.result) / NARROW_PLANE << PLACE_SHIFT;
    if (in.flags & FLAG_NARROW) {
      step(NARROW_LOAD, argument);
    } else if (operand.kind == KIND_POSITION) {
      step(POSITION_LOAD, argument);
    } else if (moves_in_runs(operand)) {
      for (int axis = 0; axis < k.rank; ++axis)
        if (k.sizes[axis] > 1 && operand.strides[axis] == 0) argument |= IS_REUSED;
      step(LOAD_1_BY_4 + item_size(operand.kind) / 2 * 2 + (k.vector == 8), argument);
    } else {
      step(STRIDED_LOAD, argument);
    }
    if (in.flags & FLAG_WAIT) step(WAIT);
  }

  void store(const Instruction& in) {
    const Operand& operand = k.operands[in.b];
    const unsigned argument = in.b | (in.flags & FLAG_ONCE ? IS_ONCE : 0);
    const bool is_int = operand.kind == KIND_INT32 || operand.kind == KIND_INT64;
    if (in.flags & FLAG_NARROW || is_int)
      return step(in.flags & FLAG_NARROW ? NARROW_STORE : INT_STORE,
                  argument | in.a << PLACE_SHIFT);
    fetch(in.a);
    const int handler = operand.kind == KIND_BFLOAT16  ? STORE_BFLOAT16
                        : operand.kind == KIND_FLOAT16 ? STORE_FLOAT16
                        : operand.kind == KIND_FLOAT32 ? STORE_FLOAT32
                                                       : STORE_BOOL;
    step(handler, argument | (moves_in_runs(operand) ? IN_RUNS : 0));
  }

  void elementwise(const Instruction& in) {
    if (in.flags & (FLAG_NARROW | FLAG_INTS)) {
      step(in.flags & FLAG_NARROW ? NARROW_OP : INT_OP, in.opcode);
      word(in.result | unsigned(in.a) << 16);
      return word(in.b | unsigned(in.c) << 16);
    }
    if (in.c && in.opcode != OP_WHERE_F) throw std::invalid_argument("a compound op on CUDA");
    fetch(in.a);
    int direct = 0;
#define X(NAME, expression) \
  if (in.opcode == OP_##NAME##_F) direct = DIRECT_##NAME;
    DVM_DIRECT_OPS(X)
#undef X
    if (in.opcode == OP_MUL_F && in.a == in.b) {
      step(SQUARE);
    } else if (direct && source_of(in.b) <= FROM_CONSTANT) {
      step(direct + source_of(in.b), place_of(in.b));
    } else if (in.opcode != OP_COPY_F) {
      const unsigned second = in.b ? as_planes(in.b, 0) : 0, third = in.c ? as_planes(in.c, 1) : 0;
      step(is_rare(in.opcode) ? int(RARE_OP) : in.opcode, second);
      if (is_rare(in.opcode) || in.c) word(in.c ? third : in.opcode);
    }
    if (kind_of(in.result) != KIND_ACCUMULATOR) step(PUT, place_of(in.result));
  }

  void decode(const Instruction& in) {
    switch (in.opcode) {
      case OP_LOAD: return load(in);
      case OP_STORE: return store(in);
      case OP_LOOP:
      case OP_END: return step(in.opcode);
#define X(FOLD, FINISH, T, identity, combine)                \
  case FOLD:                                                 \
    if (sizeof(T) == sizeof(float)) fetch(in.a);             \
    step(FOLD, place_of(in.result));                         \
    return sizeof(T) == sizeof(float) ? void() : word(in.a); \
  case FINISH: return step(FINISH, place_of(in.result));
        DVM_REDUCTIONS(X)
#undef X
      default: return elementwise(in);
    }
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

std::string specialization(const CudaKernel& k, int step_count) {
  std::string text = "#define DVM_STEPS ";
  for (int n = 0; n < step_count; ++n) text += std::to_string(k.steps[n]) + "u, ";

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
  for (int n = 0; n < k.operand_count; ++n) {
    const std::string operand = "operands[" + std::to_string(n) + "].";
    fix(operand + "kind", k.operands[n].kind);
    if (k.operands[n].lane_stride <= 1) fix(operand + "lane_stride", k.operands[n].lane_stride);
  }

  const bool whole_rows = (k.mode == MODE_COLUMN ? k.loops : k.rows) % k.tile_rows == 0;
  const bool whole_tiles = whole_rows && k.lanes % (k.tile_lanes * k.elements) == 0;
  text += "\n#define DVM_PLANES(X)";
  for (int n = 0; n < k.warp_bytes / NARROW_PLANE; ++n) text += " X(" + std::to_string(n) + ")";
  return text + "\n#define DVM_THREADS " + std::to_string(k.tile_lanes * k.tile_rows) +
         "\n#define DVM_WHOLE_TILES " + std::to_string(whole_tiles) + "\n#define DVM_WHOLE_RUNS " +
         std::to_string(k.lanes % k.vector == 0) + "\n";
}
