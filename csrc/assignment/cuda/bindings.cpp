#include "assignment/cuda/batch_binding.h"
#include "assignment/cuda/api.h"

using namespace bk;

PYBIND11_MODULE(BK_MODULE, module) {
  cuda::bind_batch(module);
  module.def("solve", [](const cuda::Batch& batch, int32_t rows, int32_t columns, py::handle cost,
                         py::handle sizes, py::handle column_sizes, bool maximize, double gate,
                         int64_t unsolved, py::handle out) {
    const cuda::AssignmentProblem problem{
        rows, columns, to_view(cost), to_view(sizes).as<int64_t>(),
        to_view(column_sizes).as<int64_t>(), maximize, gate, unsolved};
    cuda::raise_if_failed(cuda::solve(batch, problem, to_view(out).as<int64_t>()));
  });
}
