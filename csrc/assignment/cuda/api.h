// The entry point of linear_assignment on a GPU.
#pragma once

#include "assignment/cuda/batch.h"

namespace bk::cuda {

struct AssignmentProblem {
  int32_t rows, columns;  // the batch has them too, with the shorter side first
  View cost;              // (items, rows, columns) in fp32 or fp64, best with the longer adjacent
  // Each item's block, which is clamped. Null `sizes` is all of it, null `column_sizes` a square.
  const int64_t *sizes, *column_sizes;
  bool maximize;
  double gate;       // for a partial matching, max_cost, negated to maximise; otherwise NaN
  int64_t unsolved;  // for each row of an item that has no solution
};

// `out` is contiguous (items, rows): each row's column, or -1 for a row that is left out.
const char* solve(const Batch& batch, const AssignmentProblem& problem, int64_t* out);

}  // namespace bk::cuda
