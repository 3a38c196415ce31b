// A work item's matrix in scratch memory, and the passes over it.
#pragma once

#include "sinkhorn/layouts.h"

#define BK_INLINE_LAMBDA __attribute__((always_inline))

namespace bk::BK_ISA {

// Tiles lie end to end along each panel of kRows rows, so that every pass reads in order.
// Threads share out chunks of rows. Each chunk has its own column totals, and they are combined in
// order, so that no result depends on the number of threads.
template <class Layout>
class Grid {
 public:
  static constexpr int kRows = Layout::kRows;
  static constexpr int kPanelFloats = kRows * Layout::kRowFloats;
  static constexpr int64_t kChunkRows = 64;

  Grid(int64_t n, int threads)
      : threads_(threads), length_(Layout::length(n)),
        tiles_(round_up(n, kRows) * length_), totals_(ceil_div(n, kChunkRows) * length_) {}

  Layout layout;

  int64_t length() const { return length_; }  // floats enough for the rows, or for the columns
  int64_t row_floats() const { return layout.rows() * Layout::kRowFloats; }
  int64_t column_floats() const { return layout.vectors() * kLanes; }
  int64_t chunks() const { return ceil_div(layout.rows(), kChunkRows); }

  BK_INLINE Vec* panel(int64_t row) const {
    return reinterpret_cast<Vec*>(tiles_ + row * column_floats());
  }

  // Calls body(chunk, first row of a panel) for each panel.
  template <class Body>
  BK_INLINE void for_each_panel(const Body& body) const {
    if (threads_ == 1) {
      for (int64_t chunk = 0; chunk < chunks(); ++chunk) run_chunk(chunk, body);
      return;
    }
    parallel_for(chunks(), threads_, [&](int64_t chunk, int) {
      [[maybe_unused]] const FlushSubnormals flush;
      run_chunk(chunk, body);
    });
  }

  // The column totals of a chunk, which its first panel finds at zero.
  BK_INLINE float* totals(int64_t chunk, int64_t row) const {
    float* own = totals_ + chunk * length_;
    if (row % kChunkRows == 0)
      for (int64_t j = 0, end = column_floats(); j < end; j += kLanes) store(own + j, Vec{});
    return own;
  }

  // Calls finish(j, totals of the columns from float j on).
  template <class Finish>
  BK_INLINE void finish_columns(const Finish& finish) const {
    const int64_t count = chunks();
    for (int64_t j = 0, end = column_floats(); j < end; j += kLanes) {
      Vec total = load(totals_ + j);
      for (int64_t chunk = 1; chunk < count; ++chunk) total += load(totals_ + chunk * length_ + j);
      finish(j, total);
    }
  }

  // Two products for one read of the matrix K: w = weigh(i, K x), then finish(j, K^T w).
  // Both callbacks take a vector at a time, with the place of its first float.
  template <class Weigh, class Finish>
  BK_INLINE void sweep(const float* x, const Weigh& weigh, const Finish& finish) const {
    for_each_panel([&](int64_t chunk, int64_t row) BK_INLINE_LAMBDA {
      Vec dots[kRows];
      multiply(panel(row), x, dots);
      alignas(64) float weights[kPanelFloats];
      BK_UNROLL for (int k = 0; k < kPanelFloats; k += kLanes)
        store(weights + k, weigh(row * Layout::kRowFloats + k, dots[k / kLanes]));
      add_rows(panel(row), weights, totals(chunk, row));
    });
    finish_columns(finish);
  }

 private:
  // Never inlined, so that serial and threaded runs execute the same instructions.
  template <class Body>
  BK_NOINLINE void run_chunk(int64_t chunk, const Body& body) const {
    const int64_t end = std::min(layout.rows(), (chunk + 1) * kChunkRows);
    for (int64_t row = chunk * kChunkRows; row < end; row += kRows) body(chunk, row);
  }

  BK_INLINE void multiply(const Vec* tile, const float* x, Vec* dots) const {
    BK_UNROLL for (int r = 0; r < kRows; ++r) dots[r] = Vec{};
    for (int64_t j = 0, end = column_floats(); j < end; j += kLanes, tile += kRows) {
      const Vec factor = load(x + j);
      BK_UNROLL for (int r = 0; r < kRows; ++r) dots[r] += tile[r] * factor;
    }
    Layout::template fold<Add>(dots);
  }

  BK_INLINE void add_rows(const Vec* tile, const float* weights, float* totals) const {
    Vec weight[kRows];
    BK_UNROLL for (int r = 0; r < kRows; ++r) weight[r] = Layout::of_row(weights, r);
    for (int64_t j = 0, end = column_floats(); j < end; j += kLanes, tile += kRows) {
      Vec total = load(totals + j);
      BK_UNROLL for (int r = 0; r < kRows; ++r) total += tile[r] * weight[r];
      store(totals + j, total);
    }
  }

  int threads_;
  int64_t length_;
  Buffer<float> tiles_, totals_;
};

}  // namespace bk::BK_ISA
