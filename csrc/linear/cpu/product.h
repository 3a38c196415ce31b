// Matrix products whose right factor is packed once, and whose left is read where it lies.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

// A tile of the product fills three quarters of the registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int64_t kStrip = kTileVectors * kLanes;
// Sums restart after this many terms, so that a strip of the right factor stays in L1.
constexpr int64_t kDepth = 4096 / kStrip;
// So many rows share each strip while it is there.
constexpr int64_t kBlockRows = 2 * kTileRows;
constexpr int64_t kLine = 16;  // floats in a cache line

// A (depth, columns) matrix in the order that `multiply` reads it: kDepth rows at a time, and
// within those strip by strip. The last strip is filled up with zeros.
class Packed {
 public:
  Packed(int64_t most_depth, int64_t columns)
      : columns(columns), width(round_up(columns, kStrip)), data_(most_depth * width) {}

  float* strip(int64_t start, int64_t terms, int64_t column) const {
    return data_ + start * width + column * terms;
  }

  // From `row(t)`, a pointer to each row.
  template <class Row>
  void set_rows(int64_t count, const Row& row) {
    depth = count;
    for (int64_t t = 0; t < depth; ++t) set_row(t, row(t));
  }

  // Once `depth` is set, threads may each set rows of their own.
  BK_INLINE void set_row(int64_t t, const float* from) const {
    const int64_t start = t / kDepth * kDepth, terms = std::min(kDepth, depth - start);
    const int64_t end = columns;
    float* to = strip(start, terms, 0) + (t - start) * kStrip;
    int64_t column = 0;
    for (; column + kStrip <= end; column += kStrip, to += terms * kStrip)
      BK_UNROLL for (int c = 0; c < kStrip; c += kLanes) store(to + c, load(from + column + c));
    if (column < end) std::fill(std::copy(from + column, from + end, to), to + kStrip, 0.f);
  }

  // From the contiguous transpose, (columns, count).
  void set_columns(int64_t count, const float* from, int threads) {
    constexpr int64_t kShare = 64;  // columns in a task: whole strips on every instruction set
    depth = count;
    parallel_for(ceil_div(columns, kShare), threads, [&](int64_t task, int) {
      const int64_t end = std::min(columns, (task + 1) * kShare);
      for (int64_t column = task * kShare; column < end; column += kStrip)
        for (int64_t start = 0; start < depth; start += kDepth)
          set_strip(start, column, from + column * depth + start);
    });
  }

  const int64_t columns, width;
  int64_t depth = 0;

 private:
  void set_strip(int64_t start, int64_t column, const float* corner) {
    const int64_t terms = std::min(kDepth, depth - start);
    const int64_t whole = column + kStrip <= columns ? terms / kLanes * kLanes : 0;
    float* to = strip(start, terms, column);
    transpose(corner, depth, kStrip, whole, to, kStrip);
    for (int64_t t = whole; t < terms; ++t)
      for (int64_t c = 0; c < kStrip; ++c)
        to[t * kStrip + c] = column + c < columns ? corner[c * depth + t] : 0;
  }

  Buffer<float> data_;
};

// In a function of its own, the hot loop has all the registers to itself.
// It takes the first `Vectors` of the strip.
template <int Vectors = kTileVectors>
__attribute__((noinline)) inline void multiply_tile(const float* const* left, int64_t at,
                                                    int64_t step, const float* right, int64_t terms,
                                                    float* to, int64_t stride, bool add) {
  Vec sum[kTileRows][Vectors] = {};
  const float* row[kTileRows];
  BK_UNROLL for (int r = 0; r < kTileRows; ++r) row[r] = left[r];
  _Pragma("GCC unroll 4") for (int64_t t = 0; t < terms; ++t, at += step, right += kStrip) {
    Vec factor[Vectors];
    BK_UNROLL for (int v = 0; v < Vectors; ++v) factor[v] = load(right + v * kLanes);
    BK_UNROLL for (int r = 0; r < kTileRows; ++r) {
      const Vec x = splat(row[r][at]);
      BK_UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] += x * factor[v];
    }
  }
  BK_UNROLL for (int r = 0; r < kTileRows; ++r, to += stride)
    BK_UNROLL for (int v = 0; v < Vectors; ++v)
      store(to + v * kLanes, add ? load(to + v * kLanes) + sum[r][v] : sum[r][v]);
}

// Memory that is needed next. `multiply` fetches it a little at a time, behind its arithmetic.
class Lookahead {
 public:
  // Ignores what it has no room for.
  void add(const float* from, int64_t count) {
    if (size_ && spans_[size_ - 1].end == from) spans_[size_ - 1].end += count;
    else if (size_ < kMostSpans) spans_[size_++] = {from, from + count};
    lines += ceil_div(count, kLine);
  }

  BK_INLINE void fetch(int64_t count) {
    for (; count > 0 && next_ < size_; ++next_) {
      Span& span = spans_[next_];
      const int64_t left = span.end - span.begin, taken = std::min(left, count * kLine);
      for (int64_t c = 0; c < taken; c += kLine) __builtin_prefetch(span.begin + c, 0, 2);
      span.begin += taken;
      if (taken < left) return;
      count -= taken / kLine;
    }
  }

  int64_t lines = 0;

 private:
  struct Span {
    const float *begin, *end;
  };
  static constexpr unsigned kMostSpans = 16;
  Span spans_[kMostSpans];
  unsigned size_ = 0, next_ = 0;
};

// to[r][c] = Σ_t row(r)[t * step] right[t][c] for r < rows <= kBlockRows, plus itself if `add`.
// `to` has room for whole tiles.
template <class Row>
void multiply(int64_t rows, const Row& row, int64_t step, const Packed& right, float* to,
              int64_t stride, bool add, Lookahead& ahead) {
  const float* left[kBlockRows];
  for (int64_t r = 0; r < kBlockRows; ++r) left[r] = row(std::min(r, rows - 1));
  const int64_t tiles =
      ceil_div(right.depth, kDepth) * (right.width / kStrip) * ceil_div(rows, kTileRows);
  const int64_t lines = ceil_div(ahead.lines, tiles);
  for (int64_t start = 0; start < right.depth; start += kDepth) {
    const int64_t terms = std::min(kDepth, right.depth - start);
    for (int64_t column = 0; column < right.width; column += kStrip)
      for (int64_t r = 0; r < rows; r += kTileRows) {
        ahead.fetch(lines);
        multiply_tile(left + r, start * step, step, right.strip(start, terms, column), terms,
                      to + r * stride + column, stride, add || start);
      }
  }
}

}  // namespace bk::BK_ISA
