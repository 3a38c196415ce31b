// What a CUDA entry point takes. It launches once on the given stream of the current device, and
// does not wait. It returns null, or the runtime's message if the launch failed.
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

}  // namespace bk::cuda
