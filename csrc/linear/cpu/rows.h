// What every kernel does with rows: choose them, and move them to and from fp32.
#pragma once

#include "common/convert.h"
#include "common/sweep.h"

namespace bk::BK_ISA {

struct Rows {
  explicit Rows(const Problem& p) {
    live.reserve(p.rows);
    for (int64_t row = 0; row < p.rows; ++row)
      (!p.mask || p.mask[row] ? live : masked).push_back(row);
  }

  // Writes zeros to the masked rows of a (rows, width) array, if there is one.
  void clear_masked(const View& array, int64_t width, int threads) const {
    constexpr int64_t kShare = 256;
    const int64_t count = array ? masked.size() : 0;
    const int64_t bytes = width * (array.dtype == Dtype::f32 ? 4 : 2);
    parallel_for(ceil_div(count, kShare), threads, [&](int64_t task, int) {
      for (int64_t i = task * kShare; i < std::min(count, (task + 1) * kShare); ++i)
        std::memset(array.as<char>() + masked[i] * bytes, 0, bytes);
    });
  }

  std::vector<int64_t> live, masked;
};

// A row of a (rows, width) array in fp32: the array's own memory if it can be, and else `room`.
BK_INLINE float* place_of(const View& array, int64_t row, int64_t width, float* room) {
  return array.dtype == Dtype::f32 ? array.as<float>() + row * width : room;
}

BK_INLINE const float* read_row(const View& array, int64_t row, int64_t width, float* room) {
  if (array.dtype != Dtype::f32) load_row(array, row * width, 1, width, room);
  return place_of(array, row, width, room);
}

// Does nothing if `from` is the array's own row.
BK_INLINE void write_row(const View& array, int64_t row, int64_t width, const float* from) {
  if (from != place_of(array, row, width, nullptr)) store_row(array, row * width, 1, width, from);
}

// A few scratch rows for each thread.
class ScratchRows {
 public:
  ScratchRows(int threads, int64_t rows, int64_t width)
      : stride(scratch_stride(width)), size_(rows * stride), data_(scratch(threads * size_)) {}

  float* of(int thread, int64_t row = 0) const { return data_ + thread * size_ + row * stride; }

  const int64_t stride;

 private:
  const int64_t size_;
  Buffer<float> data_;
};

// A thread is worth starting for a few microseconds of work: so many elements through the steps.
inline int threads_for(int64_t elements, int threads) { return team_size(threads, elements >> 14); }

}  // namespace bk::BK_ISA
