#include "api.h"
#include "common/binding.h"

namespace bk {

static float* to_floats(py::handle tensor) { return to_view(tensor).as<float>(); }

static SinkhornProblem make_problem(int64_t samples, int64_t count, int64_t rows, int64_t columns,
                                    py::handle scores, py::handle row_sums, py::handle col_sums,
                                    py::handle sizes, py::handle column_sizes, uint32_t key0,
                                    uint32_t key1, float noise_scale, double tau,
                                    int64_t iterations, bool log, double tol, py::handle history,
                                    py::handle counts) {
  const View one = to_view(scores);
  const View each{one.data, one.dtype, {0, one.stride[0], one.stride[1], one.stride[2]}};
  return {samples, count, rows, columns, each, to_view(row_sums), to_view(col_sums),
          to_view(sizes), to_view(column_sizes), {key0, key1}, noise_scale, tau, iterations,
          log, tol, to_floats(history), to_floats(counts)};
}

static void forward(const SinkhornProblem& problem, bool hard, py::handle out, py::handle error,
                    const std::string& isa, int threads) {
  const View view = to_view(out);
  float* const errors = to_floats(error);
  const Kernels& kernels = kernels_for(isa);
  if (hard) run([&] { kernels.hard(problem, view, threads); });
  else run([&] { kernels.soft(problem, view, errors, threads); });
}

static void backward(const SinkhornProblem& problem, py::handle grad_out, py::handle each,
                     py::handle total, py::handle row_sums, py::handle col_sums,
                     const std::string& isa, int threads) {
  const View upstream = to_view(grad_out);
  const SinkhornGradients grads{to_view(each), to_view(total), to_floats(row_sums),
                                to_floats(col_sums)};
  const Kernels& kernels = kernels_for(isa);
  run([&] { kernels.backward(problem, upstream, grads, threads); });
}

}  // namespace bk

PYBIND11_MODULE(BK_MODULE, m) {
  namespace py = pybind11;
  bk::bind_isas(m);
  py::class_<bk::SinkhornProblem>(m, "Problem", py::module_local())
      .def(py::init(&bk::make_problem));
  m.def("forward", bk::forward);
  m.def("backward", bk::backward);
}
