// Matrix products whose right factor is too large for L2. Both factors are packed, and a strip of
// the right one is fetched while many rows use the strip before it.
#pragma once

#include "product.h"

namespace bk::BK_ISA {

// So many rows share each strip. Over kDepth terms they stay in L2.
constexpr int64_t kPanelRows = 16 * kTileRows;

// As `multiply_tile`, with the left factor's kTileRows numbers of each term side by side.
__attribute__((noinline)) inline void multiply_packed_tile(const float* left, const float* right,
                                                           int64_t terms, float* to, int64_t stride,
                                                           bool add) {
  Vec sum[kTileRows][kTileVectors] = {};
  BK_UNROLL for (int r = 0; r < kTileRows; ++r)
    BK_UNROLL for (int c = 0; c < kStrip; c += kLine) __builtin_prefetch(to + r * stride + c, 1);
  _Pragma("GCC unroll 4") for (int64_t t = 0; t < terms; ++t, left += kTileRows, right += kStrip) {
    Vec factor[kTileVectors];
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v) factor[v] = load(right + v * kLanes);
    BK_UNROLL for (int r = 0; r < kTileRows; ++r) {
      const Vec x = splat(left[r]);
      BK_UNROLL for (int v = 0; v < kTileVectors; ++v) sum[r][v] += x * factor[v];
    }
  }
  BK_UNROLL for (int r = 0; r < kTileRows; ++r, to += stride)
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v)
      store(to + v * kLanes, add ? load(to + v * kLanes) + sum[r][v] : sum[r][v]);
}

// Up to kPanelRows rows of a left factor, over up to kDepth terms.
class Panel {
 public:
  // From `row(r)`, a pointer to each row's first term.
  template <class Row>
  void set_rows(int64_t rows, int64_t terms, const Row& row) {
    rows_ = rows, terms_ = terms;
    for (int64_t first = 0; first < rows; first += kTileRows) {
      const float* from[kTileRows];
      for (int r = 0; r < kTileRows; ++r) from[r] = row(std::min(first + r, rows - 1));
      interleave(from, terms, tile(first));
    }
  }

  // From the transpose, in scratch rows: a vector may be read past the last column.
  void set_columns(int64_t rows, int64_t terms, const float* from, int64_t stride) {
    constexpr int64_t kAhead = 8;  // no hardware prefetcher follows so long a stride
    rows_ = rows, terms_ = terms;
    for (int64_t t = 0; t < terms; ++t, from += stride) {
      for (int64_t c = 0; t + kAhead < terms && c < rows; c += kLine)
        __builtin_prefetch(from + kAhead * stride + c);
      for (int64_t first = 0; first < rows; first += kTileRows)
        BK_UNROLL for (int r = 0; r < kTileRows; r += kLanes)
          store(tile(first) + t * kTileRows + r, load(from + first + r));
    }
  }

  // to = this times the right factor's rows from `start` on, plus itself if `add`.
  // Nothing is written outside the product's own rows and columns.
  void multiply(const Packed& right, int64_t start, float* to, int64_t stride, bool add) const {
    const int64_t size = terms_ * kStrip, share = ceil_div(size, ceil_div(rows_, kTileRows));
    const float* end = right.strip(right.depth, 0, 0);
    for (int64_t column = 0; column < right.columns; column += kStrip) {
      const float *strip = right.strip(start, terms_, column), *next = strip + size;
      const int64_t columns = std::min(kStrip, right.columns - column);
      for (int64_t r = 0; r < rows_; r += kTileRows) {
        for (int64_t c = 0; c < share && next < end; c += kLine, next += kLine)
          __builtin_prefetch(next, 0, 2);
        float* corner = to + r * stride + column;
        if (columns == kStrip && r + kTileRows <= rows_)
          multiply_packed_tile(tile(r), strip, terms_, corner, stride, add);
        else multiply_edge(r, strip, columns, corner, stride, add);
      }
    }
  }

 private:
  // Each store of a term runs on into the next term, so a tile ends with a spare line.
  static constexpr int64_t kTileSize = kDepth * kTileRows + kLine;

  float* tile(int64_t first) const { return data_ + first / kTileRows * kTileSize; }

  static void interleave(const float* const* from, int64_t terms, float* to) {
    int64_t t = 0;
    if constexpr (kLanes >= kTileRows)
      for (; t + kLanes <= terms; t += kLanes) {
        Vec square[kLanes] = {};
        BK_UNROLL for (int r = 0; r < kTileRows; ++r) square[r] = load(from[r] + t);
        transpose(square);
        BK_UNROLL for (int l = 0; l < kLanes; ++l) store(to + (t + l) * kTileRows, square[l]);
      }
    for (; t < terms; ++t)
      for (int r = 0; r < kTileRows; ++r) to[t * kTileRows + r] = from[r][t];
  }

  void multiply_edge(int64_t first, const float* strip, int64_t columns, float* to, int64_t stride,
                     bool add) const {
    float whole[kTileRows * kStrip];
    multiply_packed_tile(tile(first), strip, terms_, whole, kStrip, false);
    for (int64_t r = 0; r < std::min<int64_t>(kTileRows, rows_ - first); ++r, to += stride)
      for (int64_t c = 0; c < columns; ++c)
        to[c] = add ? to[c] + whole[r * kStrip + c] : whole[r * kStrip + c];
  }

  Buffer<float> data_{kPanelRows / kTileRows * kTileSize};
  int64_t rows_ = 0, terms_ = 0;
};

// to[r][c] = Σ_t row(r)[t] right[t][c] for r < rows <= kPanelRows, with the bits of `multiply`.
template <class Row>
void multiply_panel(int64_t rows, const Row& row, Panel& panel, const Packed& right, float* to,
                    int64_t stride) {
  for (int64_t start = 0; start < right.depth; start += kDepth) {
    const int64_t terms = std::min(kDepth, right.depth - start);
    panel.set_rows(rows, terms, [&](int64_t r) { return row(r) + start; });
    panel.multiply(right, start, to, stride, start > 0);
  }
}

// Above this many elements a weight leaves L2.
inline bool is_wide(const Problem& p) { return p.in * p.out > 1 << 18; }

}  // namespace bk::BK_ISA
