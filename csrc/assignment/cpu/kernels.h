// linear_assignment: one thread for each matrix.
#pragma once

#include "assignment/cpu/batches.h"
#include "assignment/cpu/load.h"
#include "assignment/cpu/peak.h"

namespace bk::BK_ISA {

template <class T>
BK_INLINE bool solve_block(const AssignmentProblem& p, int64_t item, Block block,
                           Solver<T>& solver) {
  solver.resize(block.rows, block.columns);
  load_costs(p, item, block, solver);
  if (p.gate) forbid_from(*p.gate, block, solver);
  const double factor = shrink_if_huge(block, solver);
  return p.gate ? solver.solve_partial(factor * *p.gate) : solver.solve();
}

template <class T>
void solve_all(const AssignmentProblem& p, int64_t* out, int threads) {
  const auto solve_one = [&](int64_t item, Solver<T>& solver) {
    const Block block = block_of(p, item);
    const bool solved = !block.rows || solve_block(p, item, block, solver);
    int64_t* const found = out + item * p.rows;
    const int64_t direct = solved && !block.turned ? block.rows : 0;
    for (int64_t i = 0; i < direct; ++i) found[i] = solver.column_of(i);
    std::fill(found + direct, found + p.rows, solved ? -1 : p.unsolved);
    for (int64_t i = 0; solved && block.turned && i < block.rows; ++i)
      if (solver.column_of(i) >= 0) found[solver.column_of(i)] = i;
  };
  int64_t rows = 1, columns = 1;
  for (int64_t item = 0; item < (p.sizes ? p.count : 1); ++item) {
    const Block block = block_of(p, item);
    rows = std::max(rows, block.rows);
    columns = std::max(columns, block.columns);
  }
  for_each_item<Solver<T>>(p.count, rows * columns, threads, solve_one, rows, columns);
}

inline void solve(const AssignmentProblem& p, int64_t* out, int threads) {
  if (p.cost.dtype == Dtype::f64) solve_all<double>(p, out, threads);
  else solve_all<float>(p, out, threads);
}

const Kernels kernels = {solve, multiply_add};

}  // namespace bk::BK_ISA
