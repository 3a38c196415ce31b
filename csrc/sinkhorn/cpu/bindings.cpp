#include "api.h"
#include "common/binding.h"

namespace bk {

static SinkhornProblem make_problem(int64_t samples, int64_t count, int64_t n, py::handle scores,
                                    py::handle sizes, uint32_t key0, uint32_t key1,
                                    float noise_scale, double tau, int64_t iterations,
                                    py::handle history) {
  return {samples, count, n, to_view(scores), to_view(sizes), {key0, key1},
          noise_scale, tau, iterations, to_view(history)};
}

static void forward(const SinkhornProblem& problem, bool hard, py::handle out,
                    const std::string& isa, int threads) {
  const View view = to_view(out);
  const Kernels& kernels = kernels_for(isa);
  run([&] { (hard ? kernels.hard : kernels.soft)(problem, view, threads); });
}

static void backward(const SinkhornProblem& problem, py::handle grad_out, py::handle each,
                     py::handle total, const std::string& isa, int threads) {
  const View views[] = {to_view(grad_out), to_view(each), to_view(total)};
  const Kernels& kernels = kernels_for(isa);
  run([&] { kernels.backward(problem, views[0], views[1], views[2], threads); });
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
