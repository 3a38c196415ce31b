#include "api.h"
#include "common/module.h"

namespace bk {
namespace {

int problem(PyObject* source, void* to) {
  long long k, batch, n, d, features;
  Problem& p = *static_cast<Problem*>(to);
  if (!PyArg_ParseTuple(source, "LLLLLO&O&O&O&O&O&O&O&O&f", &k, &batch, &n, &d, &features, in,
                        &p.passes, in, &p.residual, in, &p.projection, in, &p.projection_bias, in,
                        &p.norm_weight, in, &p.norm_bias, in, &p.weight, in, &p.bias, flags,
                        &p.mask, &p.eps))
    return 0;
  p.k = k, p.batch = batch, p.n = n, p.d = d, p.out = features;
  return 1;
}

PyObject* forward(PyObject*, PyObject* args) {
  Problem p;
  Results r;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&si", problem, &p, out, &r.mean, out, &r.variance, out,
                        &r.tokens, out, &r.peaks, &isa, &threads))
    return nullptr;
  return run(isa, [&](const Kernels& k) { k.forward(p, r, threads); });
}

}  // namespace
}  // namespace bk

BK_DEFINE_MODULE(BK_METHOD(forward))
