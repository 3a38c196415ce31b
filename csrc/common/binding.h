// What every op's pybind11 module shares.
#pragma once

#include <pybind11/pybind11.h>

#include "common/interrupt.h"
#include "common/isa.h"
#include "common/tensor.h"

namespace bk {

namespace py = pybind11;

// Reads None, or the (address, dtype, strides) that bayes_kernels._runtime.native.view makes.
inline View to_view(py::handle source) {
  View view;
  if (source.is_none()) return view;
  const auto fields = source.cast<py::tuple>();
  const auto strides = fields[2].cast<py::tuple>();
  if (strides.size() > std::size(view.stride)) throw py::value_error("too many dimensions");
  view.data = reinterpret_cast<void*>(fields[0].cast<uintptr_t>());
  view.dtype = static_cast<Dtype>(fields[1].cast<int>());
  for (size_t axis = 0; axis < strides.size(); ++axis)
    view.stride[axis] = strides[axis].cast<int64_t>();
  return view;
}

template <class Work>
void run(const Work& work) {
  if (!run_unlocked(work)) throw py::error_already_set();
}

inline void bind_isas(py::module_& module) {
  module.def("isas", [] {
    py::list names;
    for (const auto& isa : supported_isas()) names.append(isa.first);
    return names;
  });
}

}  // namespace bk
