// linear_assignment: one thread for each matrix.
#pragma once

#include "assignment/cpu/batches.h"
#include "assignment/cpu/peak.h"
#include "assignment/cpu/solver.h"

namespace bk::BK_ISA {

// Sums of costs near the largest double would overflow. A power of two changes no comparison.
inline void shrink_if_huge(const AssignmentProblem& p, Solver<double>& solver) {
  const int64_t width = solver.width();
  int64_t huge = 0;
  for (int64_t i = 0; i < p.rows; ++i) {
    const double* costs = solver.row(i);
    for (int64_t j = 0; j < width; ++j)
      huge += std::abs(costs[j]) > 0x1p960 && std::abs(costs[j]) < kDoubleInf;
  }
  for (int64_t i = 0; huge && i < p.rows; ++i)
    for (int64_t j = 0; j < width; ++j) solver.row(i)[j] *= 0x1p-64;
}

template <class T>
void load_costs(const AssignmentProblem& p, int64_t item, Solver<T>& solver) {
  const T sign = p.maximize ? -1 : 1;
  const int64_t step = p.cost.stride[2];
  for (int64_t i = 0; i < p.rows; ++i) {
    const T* from = p.cost.as<T>() + p.cost.at(item, i);
    T* to = solver.row(i);
    for (int64_t j = solver.width() - kLanes; j < solver.width(); ++j) to[j] = kInf;
    for (int64_t j = 0; j < p.columns; ++j) to[j] = sign * from[j * step];
  }
  if constexpr (std::is_same_v<T, double>) shrink_if_huge(p, solver);
}

template <class T>
void solve_all(const AssignmentProblem& p, int64_t* out, int threads) {
  const auto solve_one = [&](int64_t item, Solver<T>& solver) {
    load_costs(p, item, solver);
    const bool solved = solver.solve();
    for (int64_t i = 0; i < p.rows; ++i) out[item * p.rows + i] = solved ? solver.column_of(i) : -1;
  };
  for_each_item<Solver<T>>(p.count, p.rows * p.columns, threads, solve_one, p.rows, p.columns);
}

inline void solve(const AssignmentProblem& p, int64_t* out, int threads) {
  if (p.cost.dtype == Dtype::f64) solve_all<double>(p, out, threads);
  else solve_all<float>(p, out, threads);
}

const Kernels kernels = {solve, multiply_add};

}  // namespace bk::BK_ISA
