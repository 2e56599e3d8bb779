// Moves the CPU machine's tiles between tensors and registers. Included like cpu_vector.h.
#pragma once

// These have loops of their own.
using Bits16 = Dtype<KIND_BITS16>;
using BFloat16 = Dtype<KIND_BFLOAT16>;
using Float32 = Dtype<KIND_FLOAT32>;
using Float16 = Dtype<KIND_FLOAT16>;

template <class T>
struct Grid {
  T* data;
  Int row_stride, lane_stride;
  T& at(Int row, Int lane) const { return data[row * row_stride + lane * lane_stride]; }
};

template <class Dtype>
DVM_INLINE Real get_widened(const typename Dtype::Stored* from) {
  if constexpr (std::is_same_v<Dtype, Float16>) return get_float16(from);
  float lanes[WIDTH];
  for (int lane = 0; lane < WIDTH; ++lane) lanes[lane] = Dtype::widen(from[lane]);
  return get(lanes);
}

// As constants, the strides of a flip and of pooling let a loop use vectors.
template <class Dtype, class Loop>
DVM_INLINE void with_common_stride(Int stride, Loop loop) {
  if constexpr (std::is_same_v<Dtype, Float32> || std::is_same_v<Dtype, BFloat16> ||
                std::is_same_v<Dtype, Bits16>) {
    if (stride == -1) return loop(-1);
    if (stride == 2) return loop(2);
  }
  loop(stride);
}

// `to` is a register: its lanes are contiguous.
template <class Dtype>
__attribute__((noinline)) void gather(Grid<const typename Dtype::Stored> from,
                                      Grid<typename Dtype::Held> to, int rows, int lanes) {
  int square_rows = 0, square_lanes = 0;
  if constexpr (std::is_same_v<typename Dtype::Held, float> && sizeof(*from.data) > 1) {
    if (from.row_stride == 1 && from.lane_stride != 1) {
      square_rows = rows - rows % WIDTH;
      square_lanes = lanes - lanes % WIDTH;
      for (int lane = 0; lane < square_lanes; lane += WIDTH)
        for (int row = 0; row < square_rows; row += WIDTH) {
          Real square[WIDTH];
#pragma GCC unroll 16
          for (int n = 0; n < WIDTH; ++n) square[n] = get_widened<Dtype>(&from.at(row, lane + n));
          transpose(square, LANES);
#pragma GCC unroll 16
          for (int n = 0; n < WIDTH; ++n) put(&to.at(row + n, lane), square[n]);
        }
    }
  }
  for (int row = 0; row < rows; ++row) {
    const auto* __restrict source = &from.at(row, 0);
    auto* __restrict target = &to.at(row, 0);
    int lane = row < square_rows ? square_lanes : 0;
    if (from.lane_stride != 1) {
      with_common_stride<Dtype>(from.lane_stride, [&](Int stride) __attribute__((always_inline)) {
        for (; lane < lanes; ++lane) target[lane] = Dtype::widen(source[lane * stride]);
      });
      continue;
    }
    if constexpr (std::is_same_v<Dtype, Float16>)
      for (; lane + WIDTH <= lanes; lane += WIDTH) put(target + lane, get_float16(source + lane));
    for (; lane < lanes; ++lane) target[lane] = Dtype::widen(source[lane]);
  }
}

// `from` may be the very memory that `to` is, when a load is stored in place.
template <class Dtype>
__attribute__((noinline)) void scatter(Grid<const typename Dtype::Held> from,
                                       Grid<typename Dtype::Stored> to, int rows, int lanes) {
  for (int row = 0; row < rows; ++row) {
    const auto* source = &from.at(row, 0);
    auto* target = &to.at(row, 0);
    int lane = 0;
    if (from.lane_stride != 1 || to.lane_stride != 1) {
      for (; lane < lanes; ++lane)
        target[lane * to.lane_stride] = Dtype::narrow(source[lane * from.lane_stride]);
      continue;
    }
    if constexpr (std::is_same_v<Dtype, Float32>)
      for (; lane + WIDTH <= lanes; lane += WIDTH) put(target + lane, get(source + lane));
    if constexpr (std::is_same_v<Dtype, Float16>)
      for (; lane + WIDTH <= lanes; lane += WIDTH) put_float16(target + lane, get(source + lane));
    for (; lane < lanes; ++lane) target[lane] = Dtype::narrow(source[lane]);
  }
}

// What an index adds to the addresses of a row: one number, unless they vary along it.
struct Offsets {
  Int* data;
  bool vary;
};

// Returns whether every index is in range.
template <class T>
bool read_offsets(const T* __restrict places, Int stride, int count, const Operand& operand,
                  Int outside, Int* __restrict offsets) {
  const unsigned long long size = operand.index_size;
  const Int step = operand.index_stride;
  Int misses = 0;
  for (int n = 0; n < count; ++n) {
    const Int place = places[n * stride];
    const bool is_inside = static_cast<unsigned long long>(place) < size;
    offsets[n] = is_inside ? place * step : outside;
    misses += !is_inside;
  }
  return !misses;
}

template <class Dtype>
DVM_INLINE void gather_row(const typename Dtype::Stored* from, Int stride, Offsets offsets,
                           typename Dtype::Held* __restrict to, int lanes) {
  if (!offsets.vary)
    return gather<Dtype>({from + offsets.data[0], 0, stride}, {to, 0, 1}, 1, lanes);
  for (int lane = 0; lane < lanes; ++lane, from += stride)
    to[lane] = Dtype::widen(from[offsets.data[lane]]);
}

// It leaves out the lanes whose offsets are negative.
template <class Dtype>
DVM_INLINE void scatter_row(Grid<const typename Dtype::Held> from, Offsets offsets,
                            Grid<typename Dtype::Stored> to, int lanes) {
  if (!offsets.vary) {
    if (offsets.data[0] >= 0)
      scatter<Dtype>(from, {to.data + offsets.data[0], 0, to.lane_stride}, 1, lanes);
    return;
  }
  for (int lane = 0; lane < lanes; ++lane)
    if (offsets.data[lane] >= 0)
      (&to.at(0, lane))[offsets.data[lane]] = Dtype::narrow(from.at(0, lane));
}
