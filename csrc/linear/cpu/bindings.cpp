// The Python module of fused_linear. bayes_kernels/_ops/linear/ checks the arguments.
//
// Every array is contiguous and arrives as its address, so Python's own parser is enough.
// pybind11 would take longer to compile than all the kernels.
#include <Python.h>

#include <new>

#include "api.h"
#include "common/isa.h"

namespace bk {
namespace {

// Converters for PyArg_ParseTuple's "O&".
template <class T>
int address(PyObject* source, void* to) {
  *static_cast<T**>(to) = static_cast<T*>(PyLong_AsVoidPtr(source));
  return !PyErr_Occurred();
}

using Converter = int (*)(PyObject*, void*);
constexpr Converter in = address<const float>, out = address<float>, flags = address<const bool>;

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

struct Unlocked {
  ~Unlocked() { PyEval_RestoreThread(state); }
  PyThreadState* state = PyEval_SaveThread();
};

template <class Body>
PyObject* run(const char* isa, const Body& body) {
  try {
    const Unlocked unlocked;
    body(kernels_for(isa));
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
  Py_RETURN_NONE;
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

PyObject* isas(PyObject*, PyObject*) {
  std::string names;
  for (const auto& isa : supported_isas()) names += isa.first + " ";
  PyObject* text = PyUnicode_FromString(names.c_str());
  PyObject* list = text ? PyUnicode_Split(text, nullptr, -1) : nullptr;
  Py_XDECREF(text);
  return list;
}

PyMethodDef methods[] = {{"forward", forward, METH_VARARGS, nullptr},
                         {"backward", backward, METH_VARARGS, nullptr},
                         {"isas", isas, METH_NOARGS, nullptr},
                         {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "bayes_kernels_linear", nullptr, -1, methods};

}  // namespace
}  // namespace bk

PyMODINIT_FUNC PyInit_bayes_kernels_linear() { return PyModule_Create(&bk::definition); }
