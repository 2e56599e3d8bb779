#include "tensors.h"

#include <algorithm>
#include <stdexcept>

PyObject* reinterpret_tensor;

namespace {

PyObject *tensor_type, *parameter_type;
int handle_word;  // of a Python tensor, the one that its `_cdata` gives

void find_handle_word(PyObject* probe) {
  const Int bytes = as_int(own(PyObject_GetAttrString(tensor_type, "__basicsize__")).get());
  void **words = reinterpret_cast<void**>(probe), **end = words + bytes / sizeof *words;
  void* handle = PyLong_AsVoidPtr(own(PyObject_GetAttrString(probe, "_cdata")).get());
  handle_word = std::find(words, end, handle) - words;
  if (words + handle_word == end) throw std::runtime_error("Tensor._cdata");
}

}  // namespace

bool is_plain_tensor(PyObject* object) {
  PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == tensor_type || type == parameter_type;
}

TensorHandle handle_of(PyObject* tensor) {
  const bool is_tensor = Py_IS_TYPE(tensor, reinterpret_cast<PyTypeObject*>(parameter_type)) ||
                         PyObject_TypeCheck(tensor, reinterpret_cast<PyTypeObject*>(tensor_type));
  if (!is_tensor) fail(PyExc_TypeError, "expected a tensor");
  return {reinterpret_cast<void**>(tensor)[handle_word]};
}

void prefetch_tensor(PyObject* tensor) {
  const char* implementation = reinterpret_cast<const char**>(tensor)[handle_word];
  for (int line = 0; line < 3; ++line) __builtin_prefetch(implementation + 64 * line);
}

PyObject* link_libraries(PyObject*, PyObject* args) {
  return guarded([&] {
    const char* libtorch;
    PyObject* probe;
    if (!PyArg_ParseTuple(args, "sOOOO", &libtorch, &tensor_type, &parameter_type,
                          &reinterpret_tensor, &probe))
      throw PythonError{};
    for (PyObject* kept : {tensor_type, parameter_type, reinterpret_tensor}) Py_INCREF(kept);
    link_torch(libtorch);
    find_handle_word(probe);
    return PyLong_FromVoidPtr(handle_of(probe).data());
  });
}

// Whether a written tensor's span of addresses meets another's. `uses` has a letter for each member
// of the sequence: w for written, r for read, and anything else for what is not a tensor.
PyObject* overlaps(PyObject*, PyObject* args) {
  return guarded([&] {
    const char* uses;
    Py_ssize_t count;
    PyObject* sequence;
    if (!PyArg_ParseTuple(args, "y#O", &uses, &count, &sequence)) throw PythonError{};
    const Object members = own(PySequence_Tuple(sequence));
    std::vector<Span> spans;
    spans.reserve(count);
    for (Py_ssize_t n = 0; n < count; ++n) {
      if (uses[n] != 'w' && uses[n] != 'r') continue;
      const TensorHandle tensor = handle_of(checked(PyTuple_GetItem(members.get(), n)));
      const Int start = Int(tensor.data()), bytes = tensor.extent();
      if (start && bytes) spans.push_back({start, start + bytes, uses[n] == 'w'});
    }
    return PyBool_FromLong(a_write_overlaps(spans));
  });
}

// Of a sequence of tensors, as bytes.
PyObject* addresses(PyObject*, PyObject* tensors) {
  return guarded([&] {
    const Object members = own(PySequence_Tuple(tensors));
    std::vector<char*> found(PyTuple_Size(members.get()));
    for (size_t n = 0; n < found.size(); ++n)
      found[n] = handle_of(PyTuple_GetItem(members.get(), n)).data();
    return PyBytes_FromStringAndSize(reinterpret_cast<char*>(found.data()), 8 * found.size());
  });
}
