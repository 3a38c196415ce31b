#include "api.h"
#include "common/module.h"

namespace bk {
namespace {

int problem(PyObject* source, void* to) {
  Problem& p = *static_cast<Problem*>(to);
  long long rows, in_features, out_features;
  int relu;
  if (!PyArg_ParseTuple(source, "LLL(O&O&O&O&O&O&O&)pf(if)(if)(II)", &rows, &in_features,
                        &out_features, in, &p.input, in, &p.weight, in, &p.bias, in, &p.residual,
                        in, &p.norm_weight, in, &p.norm_bias, flags, &p.mask, &relu,
                        &p.eps, &p.input_dropout.threshold, &p.input_dropout.scale,
                        &p.dropout.threshold, &p.dropout.scale, &p.dropout_key[0],
                        &p.dropout_key[1]))
    return 0;
  p.rows = rows;
  p.in = in_features;
  p.out = out_features;
  p.relu = relu;
  return 1;
}

PyObject* forward(PyObject*, PyObject* args) {
  Problem p;
  float *result, *sums;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&si", problem, &p, out, &result, out, &sums, &isa, &threads))
    return nullptr;
  return run(isa, [&](const Kernels& k) { k.forward(p, result, sums, threads); });
}

PyObject* backward(PyObject*, PyObject* args) {
  Problem p;
  Gradients g;
  const float *saved, *upstream;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&O&O&si", problem, &p, in, &saved, in, &upstream, out,
                        &g.input, out, &g.weight, out, &g.bias, out, &g.residual, out,
                        &g.norm_weight, out, &g.norm_bias, &isa, &threads))
    return nullptr;
  return run(isa, [&](const Kernels& k) { k.backward(p, saved, upstream, g, threads); });
}

}  // namespace
}  // namespace bk

BK_DEFINE_MODULE(BK_METHOD(forward), BK_METHOD(backward))
