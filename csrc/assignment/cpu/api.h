// The entry point of linear_assignment.
#pragma once

#include <cstdint>
#include <optional>

#include "common/tensor.h"

namespace bk {

struct AssignmentProblem {
  int64_t count, rows, columns;  // each at least 1
  View cost;                     // (count, rows, columns), in fp32 or fp64
  // Each item's block, within the matrix. Null `sizes` is all of it, null `column_sizes` a square.
  const int64_t *sizes, *column_sizes;
  bool maximize;
  std::optional<double> gate;  // for a partial matching: max_cost, negated to maximise
  int64_t unsolved;            // for each row of an item that has no solution
};

struct Kernels {
  // Fills in (count, rows) contiguous columns, with -1 for a row that is left out. False if an
  // item has no solution.
  bool (*solve)(const AssignmentProblem& problem, int64_t* out, int threads);
  int64_t (*multiply_add)(int64_t rounds, int threads);  // for the benchmark: see peak.h
};

}  // namespace bk
