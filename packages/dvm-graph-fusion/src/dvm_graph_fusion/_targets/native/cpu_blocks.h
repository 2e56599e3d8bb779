// Runs a hot kernel's build: walks the outer axes, and hands it blocks of neighbouring tiles.
// Included like cpu_vector.h.
#pragma once

// In a row of up to so many lanes, loops of unknown length would cost as much as the work, and so
// would the wait for its folds.
constexpr Int SHORT_ROW = 128;
// Rows with tails come in many more lengths, and each would need a build.
constexpr Int SHORT_RAGGED_ROW = 64;
constexpr Int ANY_STRIDE = 5;
constexpr Int CACHES_HOLD = 1 << 22;  // elements of a few operands, roughly

// LLVM assumes that subnormals are kept, so where they are not its code could give other bits.
bool flushes_subnormals() {
  volatile float smallest = 0x1p-149f;
  return smallest + smallest == 0.0f;
}

bool has_loop(const Kernel& k) {
  for (int n = 0; n < k.instruction_count; ++n)
    if (k.code[n].opcode == OP_LOOP) return true;
  return false;
}

// A bit for each load that is contiguous across the rows. The build transposes it into slots.
unsigned transposed_loads(const Kernel& k) {
  if (k.sizes[0] < WIDTH || has_loop(k)) return 0;
  unsigned found = 0;
  for (int n = 0; n < k.instruction_count; ++n) {
    if (k.code[n].opcode != OP_LOAD) continue;
    const Operand& operand = k.operands[k.code[n].b];
    if (operand.kind != KIND_POSITION && !operand.index && operand.strides[0] == 1 &&
        std::abs(operand.lane_stride) > 1)
      found |= 1u << k.code[n].b;
  }
  return found;
}

bool form_of(const Kernel& k, CpuForm& form) {
  // Where indices repeat, the result depends on the order of the tiles.
  for (int n = 0; n < k.instruction_count; ++n)
    if (k.code[n].opcode == OP_STORE && k.operands[k.code[n].b].index) return false;

  std::memset(&form, 0, sizeof form);
  const auto is_ragged = [&](int lanes) { return k.lanes % lanes || k.tile_lanes % lanes; };
  form.width = WIDTH, form.run = RUN, form.chains = CHAINS;
  form.has_odd_vectors = k.mode != MODE_COLUMN && is_ragged(CHAINS * WIDTH);
  form.has_tail = is_ragged(WIDTH);
  form.has_short_rounds = k.mode == MODE_ROW && k.tile_lanes <= RUN * CHAINS * WIDTH;
  form.has_long_sums = k.mode != MODE_ELEMENTWISE && has_long_sums(k);
  form.outgrows_caches = k.rows * k.loops * k.lanes >= CACHES_HOLD;
  form.transposed = transposed_loads(k);
  form.has_short_rows = k.mode == MODE_ROW && k.lanes <= SHORT_ROW && k.sizes[0] >= WIDTH &&
                        !has_loop(k) && !form.transposed;
  form.prefetches = is_worth_prefetching(k);

  Kernel& kept = form.kernel;
  kept.mode = k.mode;
  if (k.segments == 1 && k.lanes <= (form.has_tail ? SHORT_RAGGED_ROW : SHORT_ROW))
    kept.lanes = k.lanes;
  if (k.rank > k.row_rank) kept.row_rank = k.row_rank, kept.rank = k.rank;
  kept.operand_count = k.operand_count, kept.instruction_count = k.instruction_count;
  std::memcpy(kept.code, k.code, k.instruction_count * sizeof(Instruction));
  std::memcpy(kept.constant_types, k.constant_types, k.constant_count);
  for (int n = 0; n < k.operand_count; ++n) {
    const Operand& operand = k.operands[n];
    Operand& outline = kept.operands[n];
    const Int stride = operand.lane_stride;
    outline.kind = operand.kind, outline.index = operand.index;
    outline.lane_stride = -1 <= stride && stride <= 4 ? stride : ANY_STRIDE;
    if (form.transposed >> n & 1) outline.lane_stride = 1;
    outline.strides[0] = k.mode != MODE_COLUMN && operand.strides[0];
    for (int axis = k.row_rank; axis < k.rank; ++axis)
      outline.strides[axis] = operand.strides[axis] != 0;
  }
  return true;
}

class BlockWalker {
 public:
  CpuBlock block;

  explicit BlockWalker(const Kernel& kernel) : k(kernel) {
    for (int n = 0; n < k.operand_count; ++n)
      item_sizes[n] = k.operands[n].kind == KIND_POSITION ? 1 : item_size(k.operands[n].kind);
  }

  // Sets the block that starts at a tile. Returns how many tiles it has, which is at most `most`.
  Int seek(Int tile, Int most) {
    if (is_whole_plane && most >= tiles) return step_to_next_plane(), tiles;
    if (!joins_tiles) most = 1;
    const Int split = take(tile, k.splits), segments = k.mode == MODE_ROW ? 1 : k.segments;
    const Int segment = take(tile, segments), first_lane = segment * k.tile_lanes;
    Int across = 1, down = 1;
    if (k.mode == MODE_COLUMN) {
      position[0] = take(tile, k.sizes[0]);
    } else {
      const Int bands = (k.sizes[0] - 1) / k.tile_rows + 1, band = take(tile, bands);
      across = least(most, segments - segment);
      if (across == segments) down = least(most / segments, bands - band);
      is_whole_plane = k.splits == 1 && across == segments && down == bands;
      position[0] = band * k.tile_rows;
      block.rows_left = k.sizes[0] - position[0];
      block.rows = least(down * k.tile_rows, block.rows_left);
    }
    for (int axis = 1; axis < k.row_rank; ++axis) position[axis] = take(tile, k.sizes[axis]);
    block.lanes = k.mode == MODE_ROW ? k.lanes : least(across * k.tile_lanes, k.lanes - first_lane);
    block.first_round = k.rounds * split / k.splits;
    block.end_round = k.rounds * (split + 1) / k.splits;

    for (int n = 0; n < k.operand_count; ++n) {
      const Operand& operand = k.operands[n];
      const Int offset = first_lane * operand.lane_stride + split * operand.split_stride;
      block.starts[n] = operand.address + offset * item_sizes[n];
    }
    for (int axis = 0; axis < k.row_rank; ++axis) move(axis, position[axis]);
    return tiles = across * down;
  }

 private:
  const Kernel& k;
  // Square tiles are so for the sake of the cache, unless the build has squares of its own.
  const bool joins_tiles = k.splits == 1 && (k.mode == MODE_ROW || k.segments == 1 ||
                                             k.tile_rows == 1 || transposed_loads(k));
  Int item_sizes[MAX_OPERANDS], position[MAX_AXES], tiles = 0;
  bool is_whole_plane = false;  // it has every lane and every row of the first axis

  __attribute__((always_inline)) void move(int axis, Int steps) {
    for (int n = 0; n < k.operand_count; ++n) {
      block.starts[n] += steps * k.operands[n].strides[axis] * item_sizes[n];
      asm("");  // Keeps the loop scalar: it is too short for vectors.
    }
  }

  // Planes can be so small that divisions would take most of the time.
  __attribute__((always_inline)) void step_to_next_plane() {
    int axis = 1;
    for (; ++position[axis] == k.sizes[axis]; position[axis++] = 0) move(axis, 1 - k.sizes[axis]);
    move(axis, 1);
  }
};

Fault run_build(const Kernel& k, CpuBuild build, Int first_tile, Int end_tile) {
  BlockWalker walker(k);
  CpuBlock& block = walker.block;
  block.slot_bytes = sizeof(Int) * ((k.tile_lanes + 15) / 16 * 16) + 13 * LINE;
  block.slots = Int(scratch.reserve(LINE + build.slots * block.slot_bytes));
  if (!block.slots) return FAULT_MEMORY;
  fault = FAULT_NONE;
  for (Int tile = first_tile; tile < end_tile;) {
    tile += walker.seek(tile, end_tile - tile);
    if (build.function(&k, &block)) note(FAULT_LOOKUP);
  }
  return fault;
}

// A build calls this for an op whose C it cannot translate.
void apply_op(int opcode, int lanes, void* result, const void* as, const void* bs, const void* cs) {
  const auto each = [&](auto* out, auto* type, auto function) __attribute__((always_inline)) {
    const auto *a = decltype(type)(as), *b = decltype(type)(bs), *c = decltype(type)(cs);
    for (int n = 0; n < lanes;) n += function(out + n, a + n, b + n, c + n);
  };
  switch (opcode) {
#define X(OPCODE, arity, T, Out, expression, is_long)                             \
  case OPCODE:                                                                    \
    return each((T*)result, (const T*)as, [](T* out, auto* x, auto* y, auto* z) { \
      const Vector<T> a = get(x), b = get(y), c = get(z);                         \
      put(out, result_of<OPCODE, Vector<T>>(expression));                         \
      return sizeof a / sizeof(T);                                                \
    });
    DVM_VECTOR_OPS(X)
#undef X
#define X(OPCODE, arity, In, Out, expression, is_long)                                 \
  case OPCODE:                                                                         \
    return each((Out*)result, (const In*)as, [](Out* out, auto* x, auto* y, auto* z) { \
      const In a = *x, b = *y, c = *z;                                                 \
      *out = result_of<OPCODE, Out>(expression);                                       \
      return 1;                                                                        \
    });
    DVM_SCALAR_OPS(X)
#undef X
  }
}
