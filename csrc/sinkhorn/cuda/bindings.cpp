#include "assignment/cuda/batch_binding.h"
#include "sinkhorn/cuda/api.h"

using namespace bk;

PYBIND11_MODULE(BK_MODULE, module) {
  cuda::bind_batch(module);
  module.def("sample_hard", [](const cuda::Batch& batch, py::handle scores, int64_t count,
                               py::handle key, float noise_scale, py::handle out) {
    cuda::raise_if_failed(cuda::sample_hard(batch, to_view(scores), count,
                                            to_view(key).as<int64_t>(), noise_scale,
                                            to_view(out).as<float>()));
  });
}
