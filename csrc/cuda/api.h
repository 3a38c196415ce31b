// The CUDA entry points. They launch once on the given stream of the current device, and do not
// wait. Each returns null, or the runtime's message if the launch failed.
#pragma once

#include "common/tensor.h"

namespace bk::cuda {

struct Batch {
  int64_t items;
  int32_t rows, columns;  // 1 <= rows <= columns
  char* workspace;        // of workspace_bytes(items, columns), aligned for doubles
  void* stream;
};

// Global memory that the solver needs: none while its vectors fit in shared memory.
int64_t workspace_bytes(int64_t items, int32_t columns);

// `cost` is (items, rows, columns) in fp32 or fp64, with adjacent columns. `out` is contiguous
// (items, rows): each row's column, or all -1 for an item that has no solution.
const char* solve(const Batch& batch, const View& cost, bool maximize, int64_t* out);

// `scores` is (count, n, n) in fp32, and `key` is two words, or null for no noise. `out` is
// contiguous (items / count, count, n, n): the best matchings as 0/1, or NaN where there is none.
const char* sample_hard(const Batch& batch, const View& scores, int64_t count, const int64_t* key,
                        float noise_scale, float* out);

}  // namespace bk::cuda
