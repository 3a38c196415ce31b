// The Python module of an op whose arrays are contiguous, and arrive as their addresses.
//
// Python's own parser is enough for those. pybind11 would take longer to compile than the kernels.
#pragma once

#include <Python.h>

#include <new>

#include "common/interrupt.h"
#include "common/isa.h"

namespace bk {

// Converters for PyArg_ParseTuple's "O&".
template <class T>
int address(PyObject* source, void* to) {
  *static_cast<T**>(to) = static_cast<T*>(PyLong_AsVoidPtr(source));
  return !PyErr_Occurred();
}

using Converter = int (*)(PyObject*, void*);
constexpr Converter in = address<const float>, out = address<float>, flags = address<const bool>;

template <class Body>
PyObject* run(const char* isa, const Body& body) {
  try {
    if (!run_unlocked([&] { body(kernels_for(isa)); })) return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
  Py_RETURN_NONE;
}

inline PyObject* isas(PyObject*, PyObject*) {
  std::string names;
  for (const auto& isa : supported_isas()) names += isa.first + " ";
  PyObject* text = PyUnicode_FromString(names.c_str());
  PyObject* list = text ? PyUnicode_Split(text, nullptr, -1) : nullptr;
  Py_XDECREF(text);
  return list;
}

}  // namespace bk

#define BK_JOIN_NOW(a, b) a##b
#define BK_JOIN(a, b) BK_JOIN_NOW(a, b)
#define BK_METHOD(name) {#name, bk::name, METH_VARARGS, nullptr}
#define BK_DEFINE_MODULE(...)                                                                    \
  PyMODINIT_FUNC BK_JOIN(PyInit_, BK_MODULE)() {                                                 \
    static PyMethodDef methods[] = {__VA_ARGS__, BK_METHOD(isas), {}};                           \
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "bayes_kernels", nullptr, -1, methods};  \
    return PyModule_Create(&module);                                                             \
  }
