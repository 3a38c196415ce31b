// linear_assignment's kernel.
#include "assignment/cuda/api.h"
#include "assignment/cuda/launch.cuh"

namespace bk::cuda {
namespace {

template <class T>
struct Assignment {
  Batch batch;
  const T* cost;
  int64_t item_stride, row_stride;
  bool maximize;
  int64_t* out;
};

template <bool kShared, class T>
__global__ void __launch_bounds__(kMostThreads, 1) assignment_kernel(Assignment<T> p) {
  for (int64_t item = blockIdx.x; item < p.batch.items; item += gridDim.x) {
    const Costs<T> cost{p.cost + item * p.item_stride, p.row_stride, p.maximize};
    Solver<T> solver = make_solver<kShared>(p.batch, cost);
    const bool solved = solver.solve();
    for (int32_t i = threadIdx.x; i < p.batch.rows; i += blockDim.x)
      p.out[item * p.batch.rows + i] = solved ? solver.column_of(i) : -1;
    __syncthreads();  // before the next item takes the solver's memory
  }
}

template <class T>
const char* solve_as(const Batch& batch, const View& cost, bool maximize, int64_t* out) {
  const Assignment<T> p{batch, cost.as<T>(), cost.stride[0], cost.stride[1], maximize, out};
  return launch(assignment_kernel<true, T>, assignment_kernel<false, T>, p);
}

}  // namespace

const char* solve(const Batch& batch, const View& cost, bool maximize, int64_t* out) {
  if (cost.dtype == Dtype::f64) return solve_as<double>(batch, cost, maximize, out);
  return solve_as<float>(batch, cost, maximize, out);
}

}  // namespace bk::cuda
