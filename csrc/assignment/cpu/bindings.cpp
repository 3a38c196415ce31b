#include "api.h"
#include "common/binding.h"

namespace bk {

static bool solve(int64_t count, int64_t rows, int64_t columns, py::handle cost, py::handle sizes,
                  py::handle column_sizes, bool maximize, py::handle gate, int64_t unsolved,
                  py::handle out, const std::string& isa, int threads) {
  AssignmentProblem problem{count, rows, columns, to_view(cost), to_view(sizes).as<int64_t>(),
                            to_view(column_sizes).as<int64_t>(), maximize, {}, unsolved};
  if (!gate.is_none()) problem.gate = gate.cast<double>();
  int64_t* const matches = to_view(out).as<int64_t>();
  const Kernels& kernels = kernels_for(isa);
  bool solved = false;
  run([&] { solved = kernels.solve(problem, matches, threads); });
  return solved;
}

}  // namespace bk

PYBIND11_MODULE(BK_MODULE, m) {
  bk::bind_isas(m);
  m.def("solve", bk::solve);
  m.def("multiply_add", [](int64_t rounds, const std::string& isa, int threads) {
    return bk::kernels_for(isa).multiply_add(rounds, threads);
  });
}
