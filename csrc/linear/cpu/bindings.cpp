#include "api.h"
#include "common/module.h"

namespace bk {
namespace {

// From the address of an fp32 array, or from what bayes_kernels._runtime.native.view makes.
int view(PyObject* source, void* to) {
  View& array = *static_cast<View*>(to);
  if (source == Py_None) return 1;
  if (!PyTuple_Check(source)) return address<void>(source, &array.data);
  int dtype;
  PyObject* strides;
  if (!PyArg_ParseTuple(source, "O&iO", address<void>, &array.data, &dtype, &strides)) return 0;
  array.dtype = static_cast<Dtype>(dtype);
  return 1;
}

int problem(PyObject* source, void* to) {
  Problem& p = *static_cast<Problem*>(to);
  long long rows, in_features, out_features;
  int relu, gelu;
  if (!PyArg_ParseTuple(source, "LLL(O&O&O&O&O&O&O&O&O&)ppf(if)(if)(II)", &rows, &in_features,
                        &out_features, view, &p.input, in, &p.weight, in, &p.bias, view,
                        &p.residual, in, &p.norm.weight, in, &p.norm.bias, in, &p.input_norm.weight,
                        in, &p.input_norm.bias, flags, &p.mask, &relu, &gelu, &p.eps,
                        &p.input_dropout.threshold, &p.input_dropout.scale, &p.dropout.threshold,
                        &p.dropout.scale, &p.dropout_key[0], &p.dropout_key[1]))
    return 0;
  p.rows = rows;
  p.in = in_features;
  p.out = out_features;
  p.relu = relu;
  p.gelu = gelu;
  return 1;
}

int gradients(PyObject* source, void* to) {
  Gradients& g = *static_cast<Gradients*>(to);
  return PyArg_ParseTuple(source, "O&O&O&O&O&O&O&O&", view, &g.input, out, &g.weight, out, &g.bias,
                          view, &g.residual, out, &g.norm_weight, out, &g.norm_bias, out,
                          &g.input_norm_weight, out, &g.input_norm_bias);
}

// Each entry point reads some of these.
struct Call {
  Problem p;
  Results results;
  Upstream upstream;
  Gradients grads;
  View live;  // a factor, a product, or the gradient of one
  const char* isa;
  int threads;
};

// Work that Ctrl-C stops may be started again, which work in place cannot be. It is brief.
struct Uninterrupted {
  ~Uninterrupted() { stop_flag = flag; }
  const std::atomic<bool>* flag = std::exchange(stop_flag, nullptr);
};

PyObject* forward(PyObject*, PyObject* args) {
  Call c;
  if (!PyArg_ParseTuple(args, "O&O&O&si", problem, &c.p, view, &c.results.out, view,
                        &c.results.sums, &c.isa, &c.threads))
    return nullptr;
  return run(c.isa, [&](const Kernels& k) { k.forward(c.p, c.results, c.threads); });
}

PyObject* backward(PyObject*, PyObject* args) {
  Call c;
  if (!PyArg_ParseTuple(args, "O&O&O&O&si", problem, &c.p, view, &c.upstream.saved, view,
                        &c.upstream.grad, gradients, &c.grads, &c.isa, &c.threads))
    return nullptr;
  return run(c.isa, [&](const Kernels& k) { k.backward(c.p, c.upstream, c.grads, c.threads); });
}

PyObject* before(PyObject*, PyObject* args) {
  Call c;
  if (!PyArg_ParseTuple(args, "O&O&si", problem, &c.p, view, &c.live, &c.isa, &c.threads))
    return nullptr;
  return run(c.isa, [&](const Kernels& k) { k.before(c.p, c.live, c.threads); });
}

PyObject* after(PyObject*, PyObject* args) {
  Call c;
  if (!PyArg_ParseTuple(args, "O&O&O&O&si", problem, &c.p, view, &c.live, view, &c.results.out,
                        view, &c.results.sums, &c.isa, &c.threads))
    return nullptr;
  return run(c.isa, [&](const Kernels& k) {
    const Uninterrupted in_place;
    k.after(c.p, c.live, c.results, c.threads);
  });
}

PyObject* after_backward(PyObject*, PyObject* args) {
  Call c;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&si", problem, &c.p, view, &c.upstream.saved, view,
                        &c.upstream.grad, view, &c.live, gradients, &c.grads, &c.isa, &c.threads))
    return nullptr;
  return run(c.isa, [&](const Kernels& k) {
    k.after_backward(c.p, c.upstream, c.live, c.grads, c.threads);
  });
}

PyObject* before_backward(PyObject*, PyObject* args) {
  Call c;
  if (!PyArg_ParseTuple(args, "O&O&O&si", problem, &c.p, view, &c.live, gradients, &c.grads, &c.isa,
                        &c.threads))
    return nullptr;
  return run(c.isa, [&](const Kernels& k) {
    const Uninterrupted in_place;
    k.before_backward(c.p, c.live, c.grads, c.threads);
  });
}

PyObject* is_amd(PyObject*, PyObject*) {
#if defined(__x86_64__)
  return PyBool_FromLong(__builtin_cpu_is("amd"));
#else
  Py_RETURN_FALSE;
#endif
}

}  // namespace
}  // namespace bk

BK_DEFINE_MODULE(BK_METHOD(forward), BK_METHOD(backward), BK_METHOD(before), BK_METHOD(after),
                 BK_METHOD(after_backward), BK_METHOD(before_backward), BK_METHOD(is_amd))
