// The Python module. It needs no CUDA header: streams and device memory arrive as integers.
#include <stdexcept>
#include <string>

#include "common/binding.h"
#include "cuda/api.h"

namespace {

using namespace bk;

void raise_if_failed(const char* message) {
  if (message) throw std::runtime_error(std::string("the CUDA launch failed: ") + message);
}

}  // namespace

PYBIND11_MODULE(BK_MODULE, module) {
  py::class_<cuda::Batch>(module, "Batch", py::module_local())
      .def(py::init([](int64_t items, int32_t rows, int32_t columns, uintptr_t workspace,
                       uintptr_t stream) {
        return cuda::Batch{items, rows, columns, reinterpret_cast<char*>(workspace),
                           reinterpret_cast<void*>(stream)};
      }));
  module.def("workspace_bytes", cuda::workspace_bytes);
  module.def("solve", [](const cuda::Batch& batch, py::handle cost, bool maximize, py::handle out) {
    raise_if_failed(cuda::solve(batch, to_view(cost), maximize, to_view(out).as<int64_t>()));
  });
  module.def("sample_hard", [](const cuda::Batch& batch, py::handle scores, int64_t count,
                               py::handle key, float noise_scale, py::handle out) {
    raise_if_failed(cuda::sample_hard(batch, to_view(scores), count, to_view(key).as<int64_t>(),
                                      noise_scale, to_view(out).as<float>()));
  });
}
