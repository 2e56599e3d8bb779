#include "guards.h"

#include <cstdint>

namespace {

// Guards decide, so a collision only costs time, and large arguments are not followed to their end.
class Signature {
 public:
  uint64_t kind = 0, sizes = 0;
  PyTypeObject *tensor_type, *module_type;

  void add(PyObject* value, int depth) {
    static PyObject* shape_name = PyUnicode_InternFromString("shape");
    static PyObject* dtype_name = PyUnicode_InternFromString("dtype");
    if (depth > MAX_DEPTH || ++visited > MAX_VISITED) return;
    PyTypeObject* type = Py_TYPE(value);
    mix(kind, uintptr_t(type));
    if (type == &PyBool_Type) {
      mix(kind, value == Py_True);
    } else if (type == &PyLong_Type || type == &PyFloat_Type || value == Py_None) {
      return;  // A number may be one that varies.
    } else if (type == &PyUnicode_Type) {
      mix(sizes, PyObject_Hash(value));
    } else if (PyTuple_Check(value) || PyList_Check(value)) {
      const auto item = PyTuple_Check(value) ? PyTuple_GetItem : PyList_GetItem;
      for (Py_ssize_t n = 0; n < Py_SIZE(value) && visited <= MAX_VISITED; ++n)
        add(borrow(item(value, n)).get(), depth + 1);
    } else if (PyDict_Check(value)) {
      PyObject *key, *member;
      for (Py_ssize_t at = 0; visited <= MAX_VISITED && PyDict_Next(value, &at, &key, &member);)
        add(borrow(member).get(), depth + 1);
    } else if (PyType_IsSubtype(type, tensor_type)) {
      if (type != tensor_type) return;
      if (const Object shape = attempt(PyObject_GetAttr(value, shape_name))) {
        mix(kind, PyTuple_Size(shape.get()));
        mix(sizes, PyObject_Hash(shape.get()));
      }
      mix(kind, uintptr_t(attempt(PyObject_GetAttr(value, dtype_name)).get()));
      PyErr_Clear();
    } else if (!PyType_IsSubtype(type, module_type) && !PyCallable_Check(value)) {
      if (const Object members = attempt(PyObject_GenericGetDict(value, nullptr)))
        add(members.get(), depth);
    }
  }

 private:
  static constexpr int MAX_DEPTH = 5, MAX_VISITED = 64;
  int visited = 0;

  static void mix(uint64_t& hash, uint64_t word) {
    hash = ((hash << 13 | hash >> 51) ^ word) * 0x9E3779B97F4A7C15ull;
  }

  static Object attempt(PyObject* result) {
    if (!result) PyErr_Clear();
    return result ? own(result) : nullptr;
  }
};

}  // namespace

PyObject* hash_signature(PyObject*, PyObject* args) {
  return guarded([&] {
    Signature signature;
    signature.tensor_type = reinterpret_cast<PyTypeObject*>(checked(PyTuple_GetItem(args, 0)));
    signature.module_type = reinterpret_cast<PyTypeObject*>(checked(PyTuple_GetItem(args, 1)));
    for (Py_ssize_t n = 2; n < PyTuple_Size(args); ++n) signature.add(PyTuple_GetItem(args, n), 0);
    return Py_BuildValue("KK", signature.kind, signature.sizes);
  });
}
