// linear_assignment: one thread for each matrix.
#pragma once

#include "assignment/cpu/batches.h"
#include "assignment/cpu/load.h"
#include "assignment/cpu/peak.h"
#include "assignment/cpu/sparse_solver.h"

namespace bk::BK_ISA {

// One thread's solvers.
template <class T>
class BlockSolver {
 public:
  BlockSolver(const AssignmentProblem& p, int64_t most_rows, int64_t most_columns)
      : p_(p), dense_(most_rows, most_columns) {
    if (p.gate) sparse_.reset(new SparseSolver<T>(most_rows, most_columns));
  }

  // Fills in a column for each of the item's rows. False if it has no solution.
  BK_INLINE bool solve(int64_t item, int64_t* found) {
    const Block<T> block(p_, item);
    if (block.rows && sparse_ && sparse_->solve(block, *p_.gate)) {
      write(block, *sparse_, found);
    } else if (!block.rows || solve_dense(block)) {
      write(block, dense_, found);
    } else {
      std::fill_n(found, p_.rows, p_.unsolved);
      return false;
    }
    return true;
  }

 private:
  BK_INLINE bool solve_dense(const Block<T>& block) {
    dense_.resize(block.rows, block.columns);
    load_costs(block, dense_);
    if (p_.gate) forbid_from(rounded_up<T>(*p_.gate), block.rows, dense_);
    const double factor = shrink_if_huge(block.rows, dense_);
    return p_.gate ? dense_.solve_partial(factor * *p_.gate) : dense_.solve();
  }

  template <class Solved>
  BK_INLINE void write(const Block<T>& block, const Solved& solver, int64_t* found) const {
    std::fill(found + (block.turned ? 0 : block.rows), found + p_.rows, -1);
    for (int64_t i = 0; i < block.rows; ++i) {
      const int64_t j = solver.column_of(i);
      if (!block.turned) found[i] = j;
      else if (j >= 0) found[j] = i;
    }
  }

  const AssignmentProblem& p_;
  Solver<T> dense_;
  std::unique_ptr<SparseSolver<T>> sparse_;
};

template <class T>
bool solve_all(const AssignmentProblem& p, int64_t* out, int threads) {
  int64_t rows = 1, columns = 1;
  for (int64_t item = 0; item < (p.sizes ? p.count : 1); ++item) {
    const Block<T> block(p, item);
    rows = std::max(rows, block.rows);
    columns = std::max(columns, block.columns);
  }
  std::atomic<bool> solved = true;
  const auto solve_one = [&](int64_t item, BlockSolver<T>& solver) {
    if (!solver.solve(item, out + item * p.rows)) solved = false;
  };
  for_each_item<BlockSolver<T>>(p.count, rows * columns, threads, solve_one, p, rows, columns);
  return solved;
}

inline bool solve(const AssignmentProblem& p, int64_t* out, int threads) {
  if (p.cost.dtype == Dtype::f64) return solve_all<double>(p, out, threads);
  return solve_all<float>(p, out, threads);
}

const Kernels kernels = {solve, multiply_add};

}  // namespace bk::BK_ISA
