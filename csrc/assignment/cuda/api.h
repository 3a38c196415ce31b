// The entry point of linear_assignment on a GPU.
#pragma once

#include "assignment/cuda/batch.h"

namespace bk::cuda {

// `cost` is (items, rows, columns) in fp32 or fp64, with adjacent columns. `out` is contiguous
// (items, rows): each row's column, or all -1 for an item that has no solution.
const char* solve(const Batch& batch, const View& cost, bool maximize, int64_t* out);

}  // namespace bk::cuda
