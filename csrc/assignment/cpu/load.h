// Copies one item's block into the solver, as costs to minimise, with its longer side as columns.
#pragma once

#include "assignment/cpu/solver.h"

namespace bk::BK_ISA {

// The part of an item that takes part, as the solver sees it.
struct Block {
  int64_t rows, columns;
  bool turned;  // the solver's rows are the item's columns
};

BK_INLINE Block block_of(const AssignmentProblem& p, int64_t item) {
  const int64_t rows = p.sizes ? p.sizes[item] : p.rows;
  const int64_t columns = p.column_sizes ? p.column_sizes[item] : p.sizes ? rows : p.columns;
  return {std::min(rows, columns), std::max(rows, columns), rows > columns};
}

// For a block whose rows are adjacent, and at least a vector. The last tile each way overlaps the
// one before it, so nothing outside the block is read.
inline void load_tiles(const float* from, int64_t step, float sign, Block block,
                       Solver<float>& solver) {
  float* const to = solver.row(0);
  const int64_t stride = solver.row(1) - to;
  for (int64_t left = 0; left < block.columns; left += kLanes)
    for (int64_t top = 0; top < block.rows; top += kLanes) {
      const int64_t i = std::min(top, block.rows - kLanes);
      const int64_t j = std::min(left, block.columns - kLanes);
      Vec tile[kLanes];
      BK_UNROLL for (int l = 0; l < kLanes; ++l) tile[l] = sign * load(from + (j + l) * step + i);
      transpose(tile);
      BK_UNROLL for (int l = 0; l < kLanes; ++l) store(to + (i + l) * stride + j, tile[l]);
    }
}

template <class T>
BK_INLINE void load_costs(const AssignmentProblem& p, int64_t item, Block block,
                          Solver<T>& solver) {
  const T sign = p.maximize ? -1 : 1;
  const T* const from = p.cost.as<T>() + p.cost.at(item);
  const int64_t by_row = p.cost.stride[1 + block.turned], step = p.cost.stride[2 - block.turned];
  for (int64_t i = 0; i < block.rows; ++i)
    std::fill_n(solver.row(i) + solver.width() - kLanes, kLanes, kInf);
  if constexpr (std::is_same_v<T, float>)
    if (by_row == 1 && block.rows >= kLanes) return load_tiles(from, step, sign, block, solver);
  for (int64_t i = 0; i < block.rows; ++i) {
    T* const to = solver.row(i);
    for (int64_t j = 0; j < block.columns; ++j) to[j] = sign * from[i * by_row + j * step];
  }
}

// Forbids the pairs that cost the gate or more. NaN stays.
template <class T>
void forbid_from(double gate, Block block, Solver<T>& solver) {
  constexpr T kInfinity = kInf;
  constexpr double kLargest = std::numeric_limits<T>::max();
  T limit = static_cast<T>(std::clamp(gate, -kLargest, kLargest));
  if (limit < gate) limit = std::nextafter(limit, kInfinity);  // so it compares as the gate does
  for (int64_t i = 0, width = solver.width(); i < block.rows; ++i) {
    T* const costs = solver.row(i);
    for (int64_t j = 0; j < width; ++j) costs[j] = costs[j] >= limit ? kInfinity : costs[j];
  }
}

// Sums of costs near the largest double would overflow. A power of two changes no comparison.
// Returns the factor.
template <class T>
double shrink_if_huge(Block block, Solver<T>& solver) {
  if constexpr (std::is_same_v<T, float>) return 1;
  constexpr double kFactor = 0x1p-64;
  const int64_t width = solver.width();
  int64_t huge = 0;
  for (int64_t i = 0; i < block.rows; ++i) {
    const T* costs = solver.row(i);
    for (int64_t j = 0; j < width; ++j)
      huge += std::abs(costs[j]) > 0x1p960 && std::abs(costs[j]) < kDoubleInf;
  }
  for (int64_t i = 0; huge && i < block.rows; ++i)
    for (int64_t j = 0; j < width; ++j) solver.row(i)[j] *= kFactor;
  return huge ? kFactor : 1;
}

}  // namespace bk::BK_ISA
