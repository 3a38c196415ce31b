// Copies a block into the solver, and prepares its costs.
#pragma once

#include "assignment/cpu/block.h"
#include "assignment/cpu/solver.h"

namespace bk::BK_ISA {

// For a block whose rows are adjacent, and at least a vector. The last tile each way overlaps the
// one before it, so nothing outside the block is read.
inline void load_tiles(const Block<float> block, Solver<float>& solver) {
  float* const to = solver.row(0);
  const int64_t stride = solver.row(1) - to;
  for (int64_t left = 0; left < block.columns; left += kLanes)
    for (int64_t top = 0; top < block.rows; top += kLanes) {
      const int64_t i = std::min(top, block.rows - kLanes);
      const int64_t j = std::min(left, block.columns - kLanes);
      Vec tile[kLanes];
      BK_UNROLL for (int l = 0; l < kLanes; ++l)
        tile[l] = block.sign * load(block.data + (j + l) * block.by_column + i);
      transpose(tile);
      BK_UNROLL for (int l = 0; l < kLanes; ++l) store(to + (i + l) * stride + j, tile[l]);
    }
}

template <class T>
BK_INLINE void load_costs(const Block<T> block, Solver<T>& solver) {
  for (int64_t i = 0; i < block.rows; ++i)
    std::fill_n(solver.row(i) + solver.width() - kLanes, kLanes, kInf);
  if constexpr (std::is_same_v<T, float>)
    if (block.by_row == 1 && block.rows >= kLanes) return load_tiles(block, solver);
  for (int64_t i = 0; i < block.rows; ++i) {
    T* const to = solver.row(i);
    for (int64_t j = 0; j < block.columns; ++j) to[j] = block.at(i, j);
  }
}

// Forbids the pairs that cost the limit or more. NaN stays.
template <class T>
void forbid_from(T limit, int64_t rows, Solver<T>& solver) {
  for (int64_t i = 0, width = solver.width(); i < rows; ++i) {
    T* const costs = solver.row(i);
    for (int64_t j = 0; j < width; ++j) costs[j] = costs[j] >= limit ? kInf : costs[j];
  }
}

// Sums of costs near the largest double would overflow. A power of two changes no comparison.
// Returns the factor.
template <class T>
double shrink_if_huge(int64_t rows, Solver<T>& solver) {
  if constexpr (std::is_same_v<T, float>) return 1;
  constexpr double kFactor = 0x1p-64;
  const int64_t width = solver.width();
  int64_t huge = 0;
  for (int64_t i = 0; i < rows; ++i) {
    const T* costs = solver.row(i);
    for (int64_t j = 0; j < width; ++j)
      huge += std::abs(costs[j]) > kHuge && std::abs(costs[j]) < kDoubleInf;
  }
  for (int64_t i = 0; huge && i < rows; ++i)
    for (int64_t j = 0; j < width; ++j) solver.row(i)[j] *= kFactor;
  return huge ? kFactor : 1;
}

}  // namespace bk::BK_ISA
