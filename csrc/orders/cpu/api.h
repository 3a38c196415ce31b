// draw_orders on the CPU. bayes_kernels/_ops/orders/reference.py has the definition.
#pragma once

#include <array>
#include <cstdint>

namespace bk {

// Every array is contiguous. `passes`, `batch` and `n` are at least 1, and below 2^31.
// The orders repeat those of `slots` or of `logits` if there is one, and else are jittered.
struct Problem {
  int64_t passes = 0, batch = 0, n = 0, block = 0;
  const int64_t* slots = nullptr;  // (passes, block), with any values
  const float* logits = nullptr;   // (passes, block, block), which get the fixed noise
  const bool* mask = nullptr;      // (batch, n); optional
  double spread = 0;  // of the jitter, or the unit of the logits
  bool fixed = false;  // the noise is that of `eval()`, from key[0], and not Philox
  std::array<uint32_t, 2> key = {};
};

struct Kernels {
  // `positions` is (passes, batch, n), and `ranks` (batch, n).
  void (*draw)(const Problem&, int64_t* positions, int64_t* ranks, int threads);
};

}  // namespace bk
