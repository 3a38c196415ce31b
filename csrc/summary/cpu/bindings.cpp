#include "api.h"
#include "common/module.h"

namespace bk {
namespace {

int problem(PyObject* source, void* to) {
  long long batch, rows, d, m, c, n, parts;
  Problem p;
  if (!PyArg_ParseTuple(source, "LLLLLLLO&O&O&O&O&", &batch, &rows, &d, &m, &c, &n, &parts, in,
                        &p.variance, in, &p.mean, in, &p.features, flags, &p.mask, in, &p.by_token))
    return 0;
  *static_cast<Problem*>(to) = {batch,      n,      d,          m,    c,    p.variance, p.mean,
                                p.features, p.mask, p.by_token, rows, parts};
  return 1;
}

PyObject* forward(PyObject*, PyObject* args) {
  Problem p;
  Results<float> r;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&si", problem, &p, out, &r.moments, out, &r.peaks, out,
                        &r.spread, out, &r.token_spread, &isa, &threads))
    return nullptr;
  return run(isa, [&](const Kernels& k) { k.forward(p, r, threads); });
}

PyObject* backward(PyObject*, PyObject* args) {
  Problem p;
  Results<const float> u;
  Gradients g;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&O&si", problem, &p, in, &u.moments, in, &u.peaks, in,
                        &u.spread, in, &u.token_spread, out, &g.variance, out, &g.mean, out,
                        &g.features, &isa, &threads))
    return nullptr;
  return run(isa, [&](const Kernels& k) { k.backward(p, u, g, threads); });
}

}  // namespace
}  // namespace bk

BK_DEFINE_MODULE(BK_METHOD(forward), BK_METHOD(backward))
