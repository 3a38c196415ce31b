// For few rows, packing the weight would take as long as the product. So the factors change
// places: the rows are packed, and the weight is read where it lies. The bits are the same.
#pragma once

#include "panel.h"
#include "steps.h"

namespace bk::BK_ISA {

constexpr int64_t kFewRows = 64;

// The live rows after the input's steps, transposed, strip by strip.
class FewRows {
 public:
  FewRows(const Problem& p, const int64_t* rows, int64_t size)
      : count(round_up(size, kLanes)),
        depth_(round_up(p.in, kLanes)),
        data_(round_up(count, kStrip) * depth_) {
    const ScratchRows room(1, kLanes, p.in);
    for (int64_t first = 0; first < count; first += kLanes) {
      for (int64_t r = 0; r < std::min<int64_t>(kLanes, size - first); ++r) {
        const float* x = factor_row(p, rows[first + r], room.of(0, r));
        if (x != room.of(0, r)) copy_row(x, 1, room.of(0, r), 1, p.in);
      }
      float* to = strip(first / kStrip * kStrip, 0) + first % kStrip;
      transpose(room.of(0), room.stride, kLanes, depth_, to, kStrip);
    }
  }

  float* strip(int64_t first, int64_t start) const {
    return data_ + first * depth_ + start * kStrip;
  }

  const int64_t count;  // in whole vectors

 private:
  const int64_t depth_;
  Buffer<float> data_;
};

// `multiply_tile` for the first `vectors` of a strip.
template <int Vectors = kTileVectors, class... Arguments>
BK_INLINE void multiply_vectors(int64_t vectors, Arguments... arguments) {
  if (vectors >= Vectors) multiply_tile<Vectors>(arguments...);
  else if constexpr (Vectors > 1) multiply_vectors<Vectors - 1>(vectors, arguments...);
}

constexpr int64_t kFewColumns = 48;  // in a task: whole tiles and vectors on every instruction set

// The products' columns from `first` on.
inline void multiply_few(const Problem& p, const FewRows& rows, int64_t first, float* products,
                         int64_t stride) {
  alignas(64) float transposed[kFewColumns * kFewRows];
  const int64_t columns = std::min(kFewColumns, p.out - first);
  std::fill_n(transposed + columns * kFewRows, (kFewColumns - columns) * kFewRows, 0.f);
  const int64_t tiles = ceil_div(p.in, kDepth) * ceil_div(rows.count, kStrip);
  const int64_t lines = ceil_div(kTileRows * ceil_div(p.in, kLine), tiles);
  for (int64_t c = 0; c < columns; c += kTileRows) {
    const float* weight[kTileRows];
    for (int r = 0; r < kTileRows; ++r)
      weight[r] = p.weight + std::min(first + c + r, p.out - 1) * p.in;
    Lookahead ahead;
    if (const int64_t next = first + c + kTileRows; is_wide(p) && next < p.out)
      ahead.add(p.weight + next * p.in, std::min<int64_t>(kTileRows, p.out - next) * p.in);
    for (int64_t start = 0; start < p.in; start += kDepth)
      for (int64_t r = 0; r < rows.count; r += kStrip) {
        ahead.fetch(lines);
        multiply_vectors((rows.count - r) / kLanes, weight, start, 1, rows.strip(r, start),
                         std::min(kDepth, p.in - start), transposed + c * kFewRows + r, kFewRows,
                         start > 0);
      }
  }
  transpose(transposed, kFewRows, round_up(columns, kLanes), rows.count, products + first, stride);
}

// At most kFewRows rows.
inline void forward_group(const Problem& p, const int64_t* rows, int64_t count,
                          const Results& results, int threads) {
  const FewRows packed(p, rows, count);
  const ScratchRows products(1, packed.count, p.out);
  // 32 multiply-adds take about as long as one element's steps.
  const int team = threads_for(packed.count * p.in * p.out / 32, threads);
  parallel_for(ceil_div(p.out, kFewColumns), team, [&](int64_t task, int) {
    multiply_few(p, packed, task * kFewColumns, products.of(0), products.stride);
  });
  const int finishers = threads_for(count * p.out, threads);
  parallel_for(ceil_div(count, kBlockRows), finishers, [&](int64_t block, int) {
    const int64_t first = block * kBlockRows;
    finish_rows(p, rows + first, std::min(kBlockRows, count - first), products.of(0, first),
                products.stride, results);
  });
}

// A narrow weight is soon packed: that is worth avoiding only if the rows fill pairs of vectors.
inline bool are_few(const Problem& p, int64_t rows) {
  if (is_wide(p)) return rows <= 8 * kFewRows;
  return rows <= kFewRows && 2 * rows <= std::min(p.in, p.out) &&
         round_up(rows, 2 * kLanes) <= round_up(rows, kTileRows) + 2;
}

inline void forward_few(const Problem& p, const std::vector<int64_t>& live, const Results& results,
                        int threads) {
  const int64_t total = live.size();
  const int64_t group = round_up(ceil_div(total, ceil_div(total, kFewRows)), kStrip);
  for (int64_t first = 0; first < total; first += group)
    forward_group(p, &live[first], std::min(group, total - first), results, threads);
}

}  // namespace bk::BK_ISA
