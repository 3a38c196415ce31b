// linear_assignment's kernel.
#include "assignment/cuda/api.h"
#include "assignment/cuda/launch.cuh"

namespace bk::cuda {
namespace {

struct Assignment : AssignmentProblem {
  Batch batch;
  int64_t* out;
};

__device__ int32_t clamped(int64_t size, int32_t most) {
  return size < 0 ? 0 : size < most ? size : most;
}

// kPlain is for adjacent columns and no gate, which then cost the search nothing.
template <bool kShared, bool kPlain, class T>
__global__ void __launch_bounds__(kMostThreads, 1) assignment_kernel(Assignment p) {
  for (int64_t item = blockIdx.x; item < p.batch.items; item += gridDim.x) {
    int32_t rows = p.rows, columns = p.columns;
    if (p.column_sizes) {
      rows = clamped(p.sizes[item], rows);
      columns = clamped(p.column_sizes[item], columns);
    } else if (p.sizes) {
      rows = columns = clamped(p.sizes[item], p.batch.rows);
    }
    const bool turned = rows > columns;  // the solver's rows are the shorter side
    const int64_t by_row = p.cost.stride[1], by_column = p.cost.stride[2];
    Costs<T> cost{static_cast<const T*>(p.cost.data) + item * p.cost.stride[0],
                  turned ? by_column : by_row, p.maximize};
    if constexpr (!kPlain) {
      cost.column_stride = turned ? by_row : by_column;
      cost.gate = p.gate;
    }
    Solver<T> solver =
        make_solver<kShared>(p.batch, cost, turned ? columns : rows, turned ? rows : columns);
    const bool solved = solver.solve();
    for (int32_t i = threadIdx.x; i < p.rows; i += blockDim.x) {
      int64_t found = solved ? -1 : p.unsolved;
      if (solved && i < rows) found = turned ? solver.row_of(i) : solver.column_of(i);
      p.out[item * p.rows + i] = found;
    }
    __syncthreads();  // before the next item takes the solver's memory
  }
}

template <class T>
const char* solve_as(const Assignment& p) {
  if (!p.sizes && std::isnan(p.gate) && p.cost.stride[p.rows > p.columns ? 1 : 2] == 1)
    return launch(assignment_kernel<true, true, T>, assignment_kernel<false, true, T>, p);
  return launch(assignment_kernel<true, false, T>, assignment_kernel<false, false, T>, p);
}

}  // namespace

const char* solve(const Batch& batch, const AssignmentProblem& problem, int64_t* out) {
  const Assignment p{problem, batch, out};
  return p.cost.dtype == Dtype::f64 ? solve_as<double>(p) : solve_as<float>(p);
}

}  // namespace bk::cuda
