// Keeps memory busy while the CPU machine computes. Included like cpu_vector.h.
//
// An instruction reads only a stream or two, so memory would sit idle during most of a tile. Each
// load therefore names the lines that it will probably read later, and the instructions that
// walk a whole tile ask for them in equal shares.
#pragma once

constexpr Int PREFETCH_FROM = 1 << 19;  // elements; fewer are probably in the cache
constexpr uintptr_t LINE = 64;
// A line may wait in the queue for a whole tile, so asking for the very next tile is too late.
constexpr uintptr_t TILES_AHEAD = 2;

bool is_worth_prefetching(const Kernel& k) { return k.rows * k.loops * k.lanes >= PREFETCH_FROM; }

struct Lines {
  uintptr_t next = 0, end = 0;

  __attribute__((always_inline)) void ask(uintptr_t bytes = sizeof(Real)) {
    if (next >= end) return;
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    next += bytes;
  }

  __attribute__((always_inline)) void ask_for_vectors(int count) {
    if (next >= end) return;
    for (int n = 0; n < count; ++n)
      __builtin_prefetch(reinterpret_cast<const void*>(next + n * sizeof(Real)), 0, 2);
    next += count * sizeof(Real);
  }
};

class Prefetcher {
 public:
  void want(uintptr_t start, uintptr_t bytes) {
    if (last - first == MAX_OPERANDS) ++first;
    queue[last++ % MAX_OPERANDS] = {start, start + bytes};
    wanted_bytes += bytes;
  }

  // The share follows from the tile before, which ran the same instructions.
  void start_tile() {
    if (takers) share = (wanted_bytes / takers + LINE - 1) / LINE * LINE;
    wanted_bytes = takers = 0;
  }

  // Returns the lines for a loop over `loop_bytes` to ask for, and asks for any others at once.
  __attribute__((always_inline)) Lines take(uintptr_t loop_bytes) {
    ++takers;
    Lines taken;
    for (uintptr_t left = share; left && first != last;) {
      while (taken.next < taken.end) taken.ask(LINE);
      Lines& oldest = queue[first % MAX_OPERANDS];
      const uintptr_t bytes = least(least(left, loop_bytes), oldest.end - oldest.next);
      taken = {oldest.next, oldest.next + bytes};
      left -= bytes;
      if ((oldest.next += bytes) == oldest.end) ++first;
    }
    return taken;
  }

 private:
  Lines queue[MAX_OPERANDS];
  unsigned first = 0, last = 0;
  uintptr_t share = 0, wanted_bytes = 0, takers = 0;
};
