#include "assignment/cuda/batch_binding.h"
#include "assignment/cuda/api.h"

using namespace bk;

PYBIND11_MODULE(BK_MODULE, module) {
  cuda::bind_batch(module);
  module.def("solve", [](const cuda::Batch& batch, py::handle cost, bool maximize, py::handle out) {
    cuda::raise_if_failed(cuda::solve(batch, to_view(cost), maximize, to_view(out).as<int64_t>()));
  });
}
