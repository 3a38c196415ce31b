#include "api.h"
#include "common/module.h"

namespace bk {
namespace {

int problem(PyObject* source, void* to) {
  long long batch, n, d;
  Problem& p = *static_cast<Problem*>(to);
  if (!PyArg_ParseTuple(source, "LLLO&O&O&O&O&", &batch, &n, &d, in, &p.state, in, &p.tokens, flags,
                        &p.mask, in, &p.estimates[0], in, &p.estimates[1]))
    return 0;
  p.batch = batch, p.n = n, p.d = d;
  return 1;
}

PyObject* distance_scores(PyObject*, PyObject* args) {
  Problem p;
  float *total, *distance, *token_total;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&O&si", problem, &p, out, &total, out, &distance, out,
                        &token_total, &isa, &threads))
    return nullptr;
  return run(isa, [&](const Kernels& k) {
    k.distance_scores(p, total, distance, token_total, threads);
  });
}

PyObject* estimates(PyObject*, PyObject* args) {
  Problem p;
  Heads h;
  long long features, width;
  float *of_samples, *of_tokens;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&LLf(O&O&O&O&O&O&O&O&O&O&O&O&)O&O&si", problem, &p, &features,
                        &width, &h.eps, in, &h.moments, in, &h.peaks, in, &h.of_moments, in,
                        &h.bias, in, &h.of_peaks, in, &h.norm_weight, in, &h.norm_bias, in,
                        &h.head_weight, in, &h.head_bias, in, &h.log_temperature, in,
                        &h.token_weight, in, &h.token_bias, out, &of_samples, out, &of_tokens, &isa,
                        &threads))
    return nullptr;
  h.features = features, h.width = width;
  return run(isa, [&](const Kernels& k) { k.estimates(p, h, of_samples, of_tokens, threads); });
}

PyObject* batch_moments(PyObject*, PyObject* args) {
  Problem p;
  float* moments;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&si", problem, &p, out, &moments, &isa, &threads)) return nullptr;
  return run(isa, [&](const Kernels& k) { k.batch_moments(p, moments, threads); });
}

PyObject* merged_moments(PyObject*, PyObject* args) {
  long long d;
  const float *state, *batch;
  float* merged;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "LO&O&O&si", &d, in, &state, in, &batch, out, &merged, &isa,
                        &threads))
    return nullptr;
  return run(isa, [&](const Kernels& k) { k.merged_moments(d, state, batch, merged, threads); });
}

}  // namespace
}  // namespace bk

BK_DEFINE_MODULE(BK_METHOD(distance_scores), BK_METHOD(batch_moments), BK_METHOD(merged_moments),
                 BK_METHOD(estimates))
