#include "api.h"
#include "common/module.h"

namespace bk {
namespace {

constexpr Converter indices = address<int32_t>;

int problem(PyObject* source, void* to) {
  long long batch, n, in_features, out_features;
  Problem p;
  if (!PyArg_ParseTuple(source, "LLLLO&O&O&O&", &batch, &n, &in_features, &out_features, in,
                        &p.input, in, &p.weight, in, &p.bias, flags, &p.mask))
    return 0;
  *static_cast<Problem*>(to) = {batch, n, in_features, out_features, p.input, p.weight, p.bias,
                                p.mask};
  return 1;
}

PyObject* forward(PyObject*, PyObject* args) {
  Problem p;
  float* peaks;
  int32_t* winners;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&si", problem, &p, out, &peaks, indices, &winners, &isa,
                        &threads))
    return nullptr;
  return run(isa, [&](const Kernels& k) { k.forward(p, peaks, winners, threads); });
}

PyObject* backward(PyObject*, PyObject* args) {
  Problem p;
  Gradients g;
  int32_t* winners;
  const float* upstream;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&si", problem, &p, indices, &winners, in, &upstream, out,
                        &g.input, out, &g.weight, out, &g.bias, &isa, &threads))
    return nullptr;
  return run(isa, [&](const Kernels& k) { k.backward(p, winners, upstream, g, threads); });
}

}  // namespace
}  // namespace bk

BK_DEFINE_MODULE(BK_METHOD(forward), BK_METHOD(backward))
