// The entry point of linear_assignment.
#pragma once

#include <cstdint>

#include "common/tensor.h"

namespace bk {

struct AssignmentProblem {
  int64_t count, rows, columns;  // each at least 1, with rows <= columns
  View cost;                     // (count, rows, columns), in fp32 or fp64
  bool maximize;
};

struct Kernels {
  // Fills in (count, rows) contiguous columns: all -1 for an item that has no solution.
  void (*solve)(const AssignmentProblem& problem, int64_t* out, int threads);
  int64_t (*multiply_add)(int64_t rounds, int threads);  // for the benchmark: see peak.h
};

}  // namespace bk
