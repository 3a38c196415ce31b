// What the CUDA modules share. They need no CUDA header: streams and memory arrive as integers.
#pragma once

#include <stdexcept>
#include <string>

#include "assignment/cuda/batch.h"
#include "common/binding.h"

namespace bk::cuda {

inline void raise_if_failed(const char* message) {
  if (message) throw std::runtime_error(std::string("the CUDA launch failed: ") + message);
}

inline void bind_batch(py::module_& module) {
  py::class_<Batch>(module, "Batch", py::module_local())
      .def(py::init([](int64_t items, int32_t rows, int32_t columns, uintptr_t workspace,
                       uintptr_t stream) {
        return Batch{items, rows, columns, reinterpret_cast<char*>(workspace),
                     reinterpret_cast<void*>(stream)};
      }));
  module.def("workspace_bytes", workspace_bytes);
}

}  // namespace bk::cuda
