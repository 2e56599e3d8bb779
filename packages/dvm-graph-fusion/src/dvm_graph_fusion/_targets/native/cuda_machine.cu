// The CUDA machine: an accumulator machine in which each thread holds E elements of one row.
//
// The accumulator is in hardware registers. All other values are in shared memory, where a thread
// touches only its own part, so most steps need no barrier. A load is an asynchronous copy of raw
// bytes, which are converted when they are used. E is defined on the compiler's command line.
// So is DVM_STEPS, for a build that is specialized to one kernel.
#include "cuda_memory.cuh"

// From compute capability 9.0, a kernel starts before the earlier ones have ended. So this comes
// before any load or store. The kernel just before ends only after its own wait.
DVM_INLINE void wait_for_earlier_kernels(bool lets_later_ones_start) {
#if __CUDA_ARCH__ >= 900
  if (lets_later_ones_start) asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct Machine : Cursor {
  Place planes, narrows;  // this thread's part of the first of each
  float acc[E];
  unsigned round;  // of the loop
  int exchanges;   // of totals, between warps

  DVM_MEMBER char* planes_of(unsigned thread) const {
    return reinterpret_cast<char*>(shared_memory) + thread / 32 * k.warp_bytes + thread % 32 * 16;
  }
  DVM_MEMBER unsigned thread() const { return threadIdx.y * here(k.tile_lanes) + threadIdx.x; }
  DVM_MEMBER unsigned first_round() const {
    return IS_SPECIALIZED && k.splits == 1 ? 0 : blockIdx.y;
  }
  DVM_MEMBER bool is_first_round() const { return round == first_round(); }

  // Whole registers by number, for the slower paths. An absent operand reads the first constant.
  DVM_MEMBER Int single(unsigned reg) const {
    return kind_of(reg) == KIND_NARROW ? as<Int>(narrows + number_of(reg) * NARROW_PLANE)
                                       : k.constants[number_of(reg)];
  }
  DVM_MEMBER char* element(unsigned reg, int e) const {
    return byte_of(planes + (SPREAD_PLANES + number_of(reg)) * PLANE, e * item_size(kind_of(reg)));
  }
  DVM_MEMBER Int word(unsigned reg, int e) const {
    return is_dtype(kind_of(reg)) ? read_word(element(reg, e), kind_of(reg)) : single(reg);
  }

  // acc = function(acc, operand).
  template <int From, class Function>
  DVM_MEMBER void map(unsigned place, Function function) {
    if constexpr (From == KIND_NARROW || From == KIND_CONSTANT) {
      const float b =
          From == KIND_NARROW ? as<float>(narrows + place) : as_float(unsigned(k.constants[place]));
      FOR_EACH(e, E) acc[e] = function(acc[e], b);
    } else {
      constexpr int SIZE = item_size(From), COUNT = 16 / SIZE;
      FOR_EACH(plane, (E + COUNT - 1) / COUNT) {
        const uint4 piece = as<uint4>(planes + place + plane * PLANE);
        const unsigned words[] = {piece.x, piece.y, piece.z, piece.w};
        FOR_EACH(n, COUNT < E ? COUNT : E) {
          const float b = unpack<From>(words[n * SIZE / 4], n % (4 / SIZE));
          acc[plane * COUNT + n] = function(acc[plane * COUNT + n], b);
        }
      }
    }
  }

  // Any op, with its other operands in float32 planes. A long op is done in turns that rotate the
  // accumulator, since repeating its code E times would make the machine slow to build.
  template <int Arity, int Turn, class Function>
  DVM_MEMBER void map_planes(unsigned second, unsigned third, Function function) {
    constexpr int TURN = IS_SPECIALIZED || Turn > E ? E : Turn;
    Place b = planes + second % IS_SPREAD, c = planes + third % IS_SPREAD;
    const int b_step = second & IS_SPREAD ? 0 : PLANE, c_step = third & IS_SPREAD ? 0 : PLANE;
#pragma unroll 1
    for (int turn = 0; turn < E / TURN; ++turn) {
      float done[TURN];
      FOR_EACH(plane, TURN / 4) {
        const float4 bs = Arity > 1 ? as<float4>(b) : float4{},
                     cs = Arity > 2 ? as<float4>(c) : float4{};
        done[4 * plane] = function(acc[4 * plane], bs.x, cs.x);
        done[4 * plane + 1] = function(acc[4 * plane + 1], bs.y, cs.y);
        done[4 * plane + 2] = function(acc[4 * plane + 2], bs.z, cs.z);
        done[4 * plane + 3] = function(acc[4 * plane + 3], bs.w, cs.w);
        b = b + b_step, c = c + c_step;
      }
      rotate(acc, done);
    }
  }

  // The same. A specialized build first tries a quotient or a root with no branch for each element.
  template <Handler Step, int Arity, int Turn, class Function>
  DVM_MEMBER void apply(unsigned second, unsigned third, Function function) {
    if constexpr (IS_SPECIALIZED && (Step == APPLY_DIV_F || Step == APPLY_SQRT_F)) {
      float before[E];
      FOR_EACH(e, E) before[e] = acc[e];
      OrdinaryMath math;
      map_planes<Arity, Turn>(second, third, [&](float a, float b, float) {
        return Step == APPLY_DIV_F ? math.divide(a, b) : math.root(a);
      });
      if (__builtin_expect(math.was_right(), true)) return;
      FOR_EACH(e, E) acc[e] = before[e];
    }
    map_planes<Arity, Turn>(second, third, function);
  }

  // Adds this thread's elements to a running total: one number, or in column mode E of them.
  template <class Combine>
  DVM_MEMBER void fold(unsigned place, unsigned, float identity, Combine combine) {
    if (k.mode == MODE_COLUMN) {
      // A lane beyond the row is never stored, so only a thread beyond the loop must be left out.
      FOR_EACH(plane, E / 4) {
        float4& total = as<float4>(planes + place + plane * PLANE);
        const float4 old =
            is_first_round() ? float4{identity, identity, identity, identity} : total;
        const float* mine = acc + 4 * plane;
        total = remaining ? float4{combine(old.x, mine[0]), combine(old.y, mine[1]),
                                   combine(old.z, mine[2]), combine(old.w, mine[3])}
                          : old;
      }
      return;
    }
    float& total = as<float>(narrows + place);
    total = combine(is_first_round() ? identity : total, own_total(identity, combine));
  }

  // Of this thread's elements.
  template <class Combine>
  DVM_MEMBER float own_total(float identity, Combine combine) const {
    const Lanes mine = lanes();
    float parts[4];
    if (mine.has(E - 1)) {
      FOR_EACH(e, E) parts[e % 4] = e < 4 ? acc[e] : combine(parts[e % 4], acc[e]);
    } else {
      const int count = mine.count();
      FOR_EACH(e, 4) parts[e] = identity;
      FOR_EACH(e, E) parts[e % 4] = e < count ? combine(parts[e % 4], acc[e]) : parts[e % 4];
    }
    return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
  }

  // In row mode. The second factors are in float32 planes.
  DVM_MEMBER void fold_products(unsigned place, unsigned second) {
    const Lanes mine = lanes();
    const auto sum_of_first = [&](int count) {
      float parts[2] = {};
      FOR_EACH(plane, E / 4) {
        const float4 piece = as<float4>(planes + second + plane * PLANE);
        const float factors[] = {piece.x, piece.y, piece.z, piece.w};
        FOR_EACH(n, 4)
          if (4 * plane + n < count)
            parts[n % 2] = fmaf(acc[4 * plane + n], factors[n], parts[n % 2]);
      }
      return parts[0] + parts[1];
    };
    float& total = as<float>(narrows + place);
    const float part = mine.has(E - 1) ? sum_of_first(E) : sum_of_first(mine.count());
    total = (is_first_round() ? 0.0f : total) + part;
  }

  // Of integers or doubles.
  template <class T, class Combine>
  DVM_MEMBER void fold(unsigned place, unsigned source, T identity, Combine combine) {
    const bool by_row = k.mode == MODE_ROW;
    FOR_EACH_ROLLED(e, E) {
      T& total = as<T>(by_row ? (char*)(narrows + place) : byte_of(planes + place, 8 * e));
      const T before = is_first_round() && !(by_row && e) ? identity : total;
      total = lanes().has(e) ? combine(before, from_word<T>(word(source, e))) : before;
    }
  }

  // Joins the totals of the threads that share a row, or in column mode a column.
  template <class T, class Combine>
  DVM_MEMBER void finish(unsigned place, Combine combine) {
    if (k.mode == MODE_COLUMN) {
      struct alignas(16) Piece {
        T values[16 / sizeof(T)];
      };
      constexpr int PIECES = E * sizeof(T) / 16;
      const unsigned shared_place = IS_SPECIALIZED ? 0 : place;
      const Place totals = planes + place;
      char* shared = planes_of(thread()) + shared_place;
      if (IS_SPECIALIZED && exchanges) __syncthreads();  // Others may still be reading the last.
      // Barriers cost more than additions, so each level joins several rows.
      constexpr unsigned JOINED = E > 4 ? 4 : 8;
      DVM_ROLLED
      for (unsigned rows = k.tile_rows; rows > 1; rows /= JOINED) {
        const unsigned kept = max(rows / JOINED, 1u);
        if (IS_SPECIALIZED && threadIdx.y >= kept && threadIdx.y < rows)
          FOR_EACH(n, PIECES) as<Piece>(shared + n * PLANE) = as<Piece>(totals + n * PLANE);
        __syncthreads();
        if (threadIdx.y >= kept) continue;
        DVM_ROLLED
        for (unsigned below = kept; below < rows; below += kept) {
          char* other = planes_of(thread() + below * k.tile_lanes) + shared_place;
          FOR_EACH(piece, PIECES) {
            Piece ours = as<Piece>(totals + piece * PLANE),
                  theirs = as<Piece>(other + piece * PLANE);
            FOR_EACH(n, 16 / sizeof(T)) ours.values[n] = combine(ours.values[n], theirs.values[n]);
            as<Piece>(totals + piece * PLANE) = ours;
          }
        }
      }
      // Only the first row has the totals. What the others have could fail an index's check.
      if (threadIdx.y) remaining = 0;
      return __syncthreads();
    }
    as<T>(narrows + place) = row_total(as<T>(narrows + place), combine);
  }

  // Of one value from each thread of a row. Every thread of the block must call it.
  template <class T, class Combine>
  DVM_MEMBER T row_total(T value, Combine combine) {
    const int width = here(k.tile_lanes), group = min(width & -width, 32);
    FOR_EACH(level, 5) {
      const T other = __shfl_xor_sync(~0u, value, 1 << level);
      value = group > 1 << level ? combine(value, other) : value;
    }
    if (width > group) {
      // A specialized build has this memory to itself, and uses its two halves in turn. So the next
      // barrier comes soon enough to keep a write from overtaking these reads.
      const int half = IS_SPECIALIZED ? exchanges++ % 2 * 8 : 0;
      as<T>(planes_of(thread()) + half) = value;
      __syncthreads();
      const unsigned first = threadIdx.y * width;
      value = as<T>(planes_of(first) + half);
      DVM_ROLLED
      for (int other = group; other < width; other += group)
        value = combine(value, as<T>(planes_of(first + other) + half));
      if (!IS_SPECIALIZED) __syncthreads();
    }
    return value;
  }

  DVM_MEMBER unsigned own_segment() const {
    return k.mode == MODE_ROW
               ? 0
               : blockIdx.x - divide(blockIdx.x, k.by_segments) * unsigned(k.segments);
  }

  DVM_MEMBER void enter_round() {
    const bool by_row = k.mode == MODE_ROW;
    loop = by_row ? divide(round, k.by_segments) : round * k.tile_rows + threadIdx.y;
    seek(by_row ? round - loop * unsigned(k.segments) : own_segment(),
         in_rows() && loop < unsigned(k.loops));
  }

  DVM_MEMBER void leave_loop() {
    round = first_round(), loop = 0;
    seek(own_segment(), in_rows());
  }

  DVM_MEMBER void load_narrow(char* to, const Operand& operand, const Operand& index) {
    if (operand.kind == KIND_POSITION) {
      as<Int>(to) = to_word(float(operand.address + offset_of(operand)));
      return;
    }
    const char* from = address_of(operand, item_size(operand.kind));
    if (operand.index && in_rows()) from = indexed(operand, index).at(0);
    if (!in_rows()) as<Int>(to) = 0;
    else if (operand.kind == KIND_FLOAT32) start_copy<4>(to, from);
    else if (operand.kind == KIND_INT64) start_copy<8>(to, from);
    else as<Int>(to) = read_word(from, operand.kind);
  }

  DVM_MEMBER void load_positions(Place to, const Operand& operand) {
    const int start = operand.address + offset_of(operand), stride = operand.lane_stride;
    const Lanes mine = lanes();
    const auto at = [&](int e) { return float(start + mine.of(e) * stride); };
    FOR_EACH_ROLLED(n, E / 4)
      as<float4>(to + n * PLANE) = {at(4 * n), at(4 * n + 1), at(4 * n + 2), at(4 * n + 3)};
  }

  DVM_MEMBER void start() {
    const unsigned row_block = k.mode == MODE_ROW ? blockIdx.x : divide(blockIdx.x, k.by_segments);
    row = k.mode == MODE_COLUMN ? row_block : row_block * k.tile_rows + threadIdx.y;
    exchanges = 0;
    leave_loop();
    FOR_EACH(e, E) acc[e] = 0;
    // Blocks that stay for long would leave a later kernel uneven room.
    wait_for_earlier_kernels(k.splits == 1);
  }

  // The parts of a split reduction take turns, so that together they read memory in order.
  DVM_MEMBER bool next_round() {
    round += k.splits;
    if (round < unsigned(k.rounds)) return enter_round(), true;
    return leave_loop(), false;
  }

#ifndef DVM_STEPS
  DVM_MEMBER void run() {
    planes = planes_of(thread());
    narrows = planes + k.narrow_offset - thread() % 32 * 8;
    start();
    for (int at = 0, loop_start = 0;;) {
      const unsigned code = k.steps[at++], argument = code >> 8;
      const auto next_word = [&] { return k.steps[at++]; };
#define INDEX k.operands[OPERAND.index]
      switch (code & 255) {
        default: __builtin_unreachable();
#define ON(handler) \
  break;            \
  case handler:
#include "cuda_handlers.cuh"
          ON(LOOP) loop_start = at, enter_round();
          ON(END)
            if (next_round()) at = loop_start;
          ON(STOP) return;
      }
    }
  }
#else
  // With the steps known, the same handlers compile to straight code, and the planes to hardware
  // registers. The arithmetic and its order are unchanged, and so is every bit of the result.
  __device__ static constexpr unsigned step_at(int at) {
    constexpr unsigned STEPS[] = {DVM_STEPS};
    return STEPS[at];
  }

  __device__ static constexpr int index_of(int operand) {
    constexpr int INDICES[OPERAND_MASK + 1] = {DVM_INDICES};
    return INDICES[operand];
  }

  __device__ static constexpr int after_loop(int at) {
    while ((step_at(at) & 255) != END) at += words_in(step_at(at));
    return at + 1;
  }

  template <int At>
  DVM_MEMBER void run_from() {
    constexpr unsigned code = step_at(At), argument = code >> 8, handler = code & 255;
    if constexpr (handler == LOOP && DVM_ROUNDS > 0) {
      FOR_EACH(n, DVM_ROUNDS) round = n, enter_round(), run_from<At + 1>();
      leave_loop();
      run_from<after_loop(At)>();
    } else if constexpr (handler == LOOP) {
      enter_round();
      do run_from<At + 1>();
      while (next_round());
      run_from<after_loop(At)>();
    } else if constexpr (handler != END && handler != STOP) {
      constexpr unsigned first = step_at(At + 1), second = step_at(At + words_in(code) - 1);
      // An operand that is picked at run time would put the whole kernel on each thread's stack.
      constexpr int index = index_of(argument & OPERAND_MASK);
#define INDEX k.operands[index]
      int taken = 0;
      const auto next_word = [&] { return taken++ ? second : first; };
#define ON(chosen) if constexpr (handler == (chosen))
#include "cuda_handlers.cuh"
      run_from<At + words_in(code)>();
    }
  }

  DVM_MEMBER void run() {
#define X(number) uint4 plane_##number;
    DVM_PLANES(X)
#undef X
#define X(number) reinterpret_cast<char*>(&plane_##number),
    char* const variables[] = {DVM_PLANES(X)};
#undef X
    planes = {variables, 0};
    narrows = planes + k.narrow_offset;
    start();
    run_from<0>();
  }
#endif
};

#ifdef DVM_STACK
extern "C" __global__ void __launch_bounds__(STACK_THREADS)
    dvm_machine(const __grid_constant__ CudaStack stack) {
  int member = 0;
  while (blockIdx.x >= stack.members[member].end_block) ++member;
  const CudaStack::Member ours = stack.members[member];
  const CudaStack::Member before = member ? stack.members[member - 1] : CudaStack::Member{};

  unsigned* words = reinterpret_cast<unsigned*>(shared_memory) + stack.kernel_offset / 4;
  for (int n = threadIdx.x; n < sizeof(CudaKernel) / 4; n += STACK_THREADS) words[n] = 0;
  __syncthreads();
  for (int n = before.end_word + threadIdx.x; n < ours.end_word; n += STACK_THREADS)
    words[stack.places[n]] = stack.words[n];
  __syncthreads();

  const CudaKernel& k = *reinterpret_cast<const CudaKernel*>(words);
  const unsigned block = blockIdx.x - before.end_block, across = k.tile_lanes, parts = k.splits;
  if (threadIdx.x < across * k.tile_rows)
    Machine{{k, {threadIdx.x % across, threadIdx.x / across}, {block / parts, block % parts}}}
        .run();
}
#else
extern "C" __global__ void __launch_bounds__(DVM_THREADS)
    dvm_machine(const __grid_constant__ CudaKernel kernel) {
#ifdef DVM_STEPS
  CudaKernel k = kernel;
  DVM_FIXED_FIELDS
  Machine{{k}}.run();
#else
  Machine{{kernel}}.run();
#endif
}
#endif
