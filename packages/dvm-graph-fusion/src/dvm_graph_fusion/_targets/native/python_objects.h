// References and errors over Python's stable ABI, so that one build serves every supported Python.
#pragma once
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <memory>
#include <string>

// Python's own exception is already set.
struct PythonError {};

// An owned reference.
using Object = std::shared_ptr<PyObject>;

inline PyObject* checked(PyObject* object) { return object ? object : throw PythonError{}; }
inline Object own(PyObject* object) { return Object(checked(object), Py_DecRef); }
inline Object borrow(PyObject* object) { return own(Py_NewRef(object)); }

[[noreturn]] inline void fail(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw PythonError{};
}

template <class Function>
PyObject* guarded(Function function) {
  try {
    return function();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

inline long long as_int(PyObject* number) {
  const long long value = PyLong_AsLongLong(number);
  return value == -1 && PyErr_Occurred() ? throw PythonError{} : value;
}
