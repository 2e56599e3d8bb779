// Reduces a tile. Included like cpu_vector.h.
//
// The error of adding terms one by one grows with their number. So they are added in short runs,
// and a sum of many runs carries along what its additions have lost.
#pragma once

constexpr int RUN = 16;
constexpr int CHAINS = 4;  // independent sums hide the adder's latency

bool has_long_sums(const Kernel& k) {
  const Int runs_in_tile = k.mode == MODE_ROW ? (k.tile_lanes - 1) / (RUN * CHAINS * WIDTH) + 1
                                              : (k.tile_rows - 1) / RUN + 1;
  return k.rounds / k.splits * runs_in_tile > RUN;
}

// Running totals: a vector for each row of a tile, or in column mode one row.
struct Totals {
  float* values;
  float* lost;  // for Kahan's summation; null unless these are long sums

  template <class Combine>
  __attribute__((always_inline)) void add(int at, Real part, Combine combine) const {
    const Real before = get(values + at);
    if (!lost) return put(values + at, combine(before, part));
    const Real term = part + get(lost + at), after = before + term, rest = term - (after - before);
    put(values + at, after);
    put(lost + at, rest - rest == 0.0f ? rest : 0.0f);  // an infinite total has lost nothing
  }
};

// Joins each WIDTH terms to WIDTH totals. Both move on by their steps.
template <class T, class Combine>
DVM_INLINE void fold_words(const T* __restrict terms, int step, int count, T* __restrict totals,
                           int total_step, Combine combine) {
  for (; count >= WIDTH; count -= WIDTH, terms += step, totals += total_step)
    for (int n = 0; n < WIDTH; ++n) totals[n] = combine(totals[n], terms[n]);
  for (int n = 0; n < count; ++n) totals[n] = combine(totals[n], terms[n]);
}

// What two folds hold while they share a loop.
struct Pair {
  Real first, second;
};

DVM_INLINE Real chosen(Whole mask, Real a, Real b) { return mask ? a : b; }
DVM_INLINE Pair chosen(Whole mask, Pair a, Pair b) {
  return {mask ? a.first : b.first, mask ? a.second : b.second};
}

struct FoldedTile {
  Register a, b;
  int rows, lanes;
  bool by_row;
  Lines lines_of_a, lines_of_b;

  // Joins term(a, b) over each run, and calls add(offset of its total, result).
  template <class Value, class Term, class Combine, class Add>
  __attribute__((always_inline)) void fold(Value identity, Term term, Combine combine, Add add) {
    if (by_row) along_rows(identity, term, combine, add);
    else down_columns(identity, term, combine, add);
  }

 private:
  template <class Value, class Term, class Combine, class Add>
  __attribute__((always_inline)) void along_rows(Value identity, Term term, Combine combine,
                                                 Add add) {
    for (int row = 0; row < rows; ++row) {
      const float *left = a.row<float>(row), *right = b.row<float>(row);
      const auto next = [&]() __attribute__((always_inline)) {
        const Value value = term(get(left), get(right));
        left += a.step, right += b.step;
        return value;
      };
      for (int done = 0; done < lanes; done += RUN * CHAINS * WIDTH) {
        Value parts[CHAINS] = {identity, identity, identity, identity};
        int count = least(lanes - done, RUN * CHAINS * WIDTH);
        for (; count >= CHAINS * WIDTH; count -= CHAINS * WIDTH) {
          lines_of_a.ask_for_vectors(CHAINS), lines_of_b.ask_for_vectors(CHAINS);
#pragma GCC unroll 4
          for (int chain = 0; chain < CHAINS; ++chain) parts[chain] = combine(parts[chain], next());
        }
        for (; count >= WIDTH; count -= WIDTH) parts[0] = combine(parts[0], next());
        if (count) parts[1] = combine(parts[1], chosen(lane_numbers() < count, next(), identity));
        add(row * WIDTH, combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])));
      }
    }
  }

  template <class Value, class Term, class Combine, class Add>
  __attribute__((always_inline)) void down_columns(Value identity, Term term, Combine combine,
                                                   Add add) {
    for (int first = 0; first < rows; first += RUN) {
      const int count = least(rows - first, RUN);
      const float *left = a.row<float>(first), *right = b.row<float>(first);
      for (int lane = 0; lane < lanes; lane += WIDTH, left += a.step, right += b.step) {
        const auto at = [&](int row) __attribute__((always_inline)) {
          return term(get(left + row * a.row_stride), get(right + row * b.row_stride));
        };
        Value part = identity;
        int row = 0;
        for (; row + 4 <= count; row += 4) {
          lines_of_a.ask_for_vectors(4), lines_of_b.ask_for_vectors(4);
          const Value four =
              combine(combine(at(row), at(row + 1)), combine(at(row + 2), at(row + 3)));
          part = combine(part, four);
        }
        for (; row < count; ++row) {
          lines_of_a.ask(), lines_of_b.ask();
          part = combine(part, at(row));
        }
        add(lane, part);
      }
    }
  }
};
