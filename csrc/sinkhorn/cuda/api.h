// The entry point of hard samples on a GPU.
#pragma once

#include "assignment/cuda/batch.h"

namespace bk::cuda {

// `scores` is (count, n, n) in fp32, and `key` is two words, or null for no noise. `out` is
// contiguous (items / count, count, n, n): the best matchings as 0/1, or NaN where there is none.
const char* sample_hard(const Batch& batch, const View& scores, int64_t count, const int64_t* key,
                        float noise_scale, float* out);

}  // namespace bk::cuda
