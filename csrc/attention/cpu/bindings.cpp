#include "api.h"
#include "common/binding.h"

namespace bk {
namespace {

Problem make_problem(const py::kwargs& given) {
  const auto shape = given["shape"].cast<py::sequence>();
  const auto key = given["dropout_key"].cast<py::sequence>();
  const auto reduce = given["reduce"].cast<std::string>();
  Problem p;
  p.batch = shape[0].cast<int64_t>();
  p.heads = shape[1].cast<int64_t>();
  p.n = shape[2].cast<int64_t>();
  p.d = shape[3].cast<int64_t>();
  p.passes = given["passes"].cast<int64_t>();
  p.radius = given["radius"].cast<int64_t>();
  p.query = to_view(given["query"]);
  p.key = to_view(given["key"]);
  p.value = to_view(given["value"]);
  p.bias = to_view(given["bias"]);
  p.positions = to_view(given["positions"]);
  p.ranks = to_view(given["ranks"]);
  p.mask = to_view(given["mask"]);
  p.query_mask = to_view(given["query_mask"]);
  p.block = given["block"].cast<int64_t>();
  p.log_cap = given["log_cap"].cast<float>();
  p.dropout_key = {key[0].cast<uint32_t>(), key[1].cast<uint32_t>()};
  p.dropout_threshold = given["dropout_threshold"].cast<int32_t>();
  p.dropout_scale = given["dropout_scale"].cast<float>();
  p.causal = given["causal"].cast<bool>();
  p.scale = given["scale"].cast<float>();
  p.reduce = reduce == "none"     ? Reduce::none
             : reduce == "mean"   ? Reduce::mean
             : reduce == "pooled" ? Reduce::pooled
                                  : Reduce::mean_var;
  if (!indices_are_valid(p)) throw py::index_error("positions or ranks are invalid");
  return p;
}

int64_t forward(const Problem& p, py::handle out, py::handle var, const std::string& isa,
                int threads) {
  Outputs outputs{to_view(out), to_view(var)};
  if (p.reduce == Reduce::pooled) outputs.sums = std::exchange(outputs.var, {}).as<float>();
  int64_t direct_rows = 0;
  run([&] { direct_rows = kernels_for(isa).forward(p, outputs, threads); });
  return direct_rows;
}

void backward(const Problem& p, py::handle out, py::handle var, py::handle query, py::handle key,
              py::handle value, py::handle bias, py::handle relaxed, const std::string& isa,
              int threads) {
  const Outputs upstream{to_view(out), to_view(var)};
  const Gradients grads{to_view(query), to_view(key), to_view(value), to_view(bias),
                        to_view(relaxed)};
  run([&] { kernels_for(isa).backward(p, upstream, grads, threads); });
}

}  // namespace
}  // namespace bk

PYBIND11_MODULE(BK_MODULE, module) {
  namespace py = pybind11;
  bk::bind_isas(module);
  py::class_<bk::Problem>(module, "Problem", py::module_local()).def(py::init(&bk::make_problem));
  module.def("forward", bk::forward);
  module.def("backward", bk::backward);
}
