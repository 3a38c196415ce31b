// A work item's matrix in scratch memory, and the passes over it.
#pragma once

#include "sinkhorn/cpu/layouts.h"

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

  Grid(const SinkhornProblem& p, int threads)
      : threads_(threads), row_length_(Layout::length(p.rows)), length_(Layout::length(p.columns)),
        own_(round_up(p.rows, kRows) * length_), totals_(ceil_div(p.rows, kChunkRows) * length_) {}

  Layout layout;

  // Floats enough for a value for each row, or each column, of any item; and those of this one.
  int64_t row_length() const { return row_length_; }
  int64_t column_length() const { return length_; }
  int64_t row_floats() const { return layout.rows() * Layout::kRowFloats; }
  int64_t column_floats() const { return layout.vectors() * kLanes; }
  int64_t chunks() const { return ceil_div(layout.rows(), kChunkRows); }

  // Keeps the matrix in this memory, which has room for it, or in its own for null.
  void place(float* memory) { tiles_ = memory ? memory : +own_; }
  bool is_borrowing() const { return tiles_ != own_; }

  BK_INLINE Vec* panel(int64_t row) const {
    return reinterpret_cast<Vec*>(tiles_ + row * column_floats());
  }

  // Calls body(chunk, its first row, the row after its last) for each chunk. A thread always gets
  // the same chunks, and starts where it last stopped, so that the first are still in its cache.
  template <class Body>
  BK_INLINE void for_each_chunk(const Body& body) const {
    const int64_t count = chunks();
    const int team = team_size(threads_, count);
    reversed_ = !reversed_;
    if (team == 1) return run_chunks(0, count, body);
#if defined(_OPENMP)
#pragma omp parallel for schedule(static) num_threads(team)
#endif
    for (int member = 0; member < team; ++member) {
      [[maybe_unused]] const FlushSubnormals flush;
      run_chunks(count * member / team, count * (member + 1) / team, body);
    }
  }

  // Calls body(chunk, first row of a panel) for each panel.
  template <class Body>
  BK_INLINE void for_each_panel(const Body& body) const {
    for_each_chunk([&](int64_t chunk, int64_t begin, int64_t end) BK_INLINE_LAMBDA {
      for (int64_t row = begin; row < end; row += kRows) body(chunk, row);
    });
  }

  float* totals(int64_t chunk) const { return totals_ + chunk * length_; }

  // Calls finish(j, totals of the columns from float j on).
  template <class Finish>
  BK_INLINE void finish_columns(const Finish& finish) const {
    const int64_t count = chunks();
    if (count > kChunksAtOnce) add_chunks_in_pairs(count);
    for (int64_t j = 0, end = column_floats(); j < end; j += kLanes) {
      Vec total = load(totals_ + j);
      for (int64_t chunk = 1; chunk < std::min(count, kChunksAtOnce); ++chunk)
        total += load(totals_ + chunk * length_ + j);
      finish(j, total);
    }
  }

  // Two products for one read of the matrix K: stores w = weigh(i, K x), then finish(j, K^T w).
  // Both callbacks take a vector at a time, with the place of its first float.
  template <class Weigh, class Finish>
  BK_INLINE void sweep(const float* x, float* w, const Weigh& weigh, const Finish& finish) const {
    const auto run = [&](int64_t chunk, int64_t begin, int64_t end) BK_INLINE_LAMBDA {
      // If two panels fit in the first cache, the second product runs one behind, so that it
      // never waits for its weights.
      const int64_t floats = column_floats(), lag = 2 * kRows * floats <= kCachedFloats ? kRows : 0;
      for (int64_t row = begin; row < end + lag; row += kRows) {
        if (row < end) {
          Vec dots[kRows];
          if (Layout::kMatrices == 1 && floats > kFloatsAtOnce) dots[0] = multiply_wide(row, x);
          else multiply(panel(row), x, floats, dots);
          BK_UNROLL for (int k = 0; k < kPanelFloats; k += kLanes) {
            const int64_t i = row * Layout::kRowFloats + k;
            store(w + i, weigh(i, dots[k / kLanes]));
          }
        }
        if (row - lag == begin) add_rows<true>(begin, w, totals(chunk));
        else if (row - lag > begin) add_rows<false>(row - lag, w, totals(chunk));
      }
    };
    // No thread shares a single chunk, and a call would be much of its time.
    if (Layout::kMatrices > 1 || chunks() == 1) run(0, 0, layout.rows());
    else for_each_chunk(run);
    finish_columns(finish);
  }

 private:
  static constexpr int64_t kCachedFloats = 4096;
  // Longer sums are split, or their rounding would grow with a tall or a wide matrix's length.
  static constexpr int64_t kChunksAtOnce = 64, kFloatsAtOnce = 4096;

  BK_NOINLINE void add_chunks_in_pairs(int64_t count) const {
    while (count > kChunksAtOnce) {
      const int64_t left = std::max(ceil_div(count, 2), kChunksAtOnce);
      for (int64_t chunk = left; chunk < count; ++chunk)
        for (int64_t j = 0; j < column_floats(); j += kLanes)
          store(totals(chunk - left) + j, load(totals(chunk - left) + j) + load(totals(chunk) + j));
      count = left;
    }
  }

  template <class Body>
  BK_INLINE void run_chunks(int64_t begin, int64_t end, const Body& body) const {
    for (int64_t k = begin; k < end; ++k) run_chunk(reversed_ ? begin + end - 1 - k : k, body);
  }

  // Never inlined, so that serial and threaded runs execute the same instructions.
  template <class Body>
  BK_NOINLINE void run_chunk(int64_t chunk, const Body& body) const {
    body(chunk, chunk * kChunkRows, std::min(layout.rows(), (chunk + 1) * kChunkRows));
  }

  BK_INLINE void multiply(const Vec* tile, const float* x, int64_t floats, Vec* dots) const {
    BK_UNROLL for (int r = 0; r < kRows; ++r) dots[r] = Vec{};
    for (int64_t j = 0; j < floats; j += kLanes, tile += kRows) {
      const Vec factor = load(x + j);
      BK_UNROLL for (int r = 0; r < kRows; ++r) dots[r] += tile[r] * factor;
    }
    Layout::template fold<Add>(dots);
  }

  BK_NOINLINE Vec multiply_wide(int64_t row, const float* x) const {
    Vec total{}, dots[kRows];
    for (int64_t j = 0; j < column_floats(); j += kFloatsAtOnce) {
      const int64_t floats = std::min(column_floats() - j, kFloatsAtOnce);
      multiply(panel(row) + j / kLanes * kRows, x + j, floats, dots);
      total += dots[0];
    }
    return total;
  }

  template <bool First>
  BK_INLINE void add_rows(int64_t row, const float* w, float* totals) const {
    const Vec* tile = panel(row);
    Vec weight[kRows];
    BK_UNROLL for (int r = 0; r < kRows; ++r) weight[r] = Layout::of_row(w, row + r);
    for (int64_t j = 0, end = column_floats(); j < end; j += kLanes, tile += kRows) {
      Vec total = First ? Vec{} : load(totals + j);
      BK_UNROLL for (int r = 0; r < kRows; ++r) total += tile[r] * weight[r];
      store(totals + j, total);
    }
  }

  int threads_;
  mutable bool reversed_ = false;
  int64_t row_length_, length_;
  Buffer<float> own_, totals_;
  float* tiles_ = own_;
};

}  // namespace bk::BK_ISA
