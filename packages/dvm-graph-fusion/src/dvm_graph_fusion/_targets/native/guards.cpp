#include "guards.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

// _routes/fuse/record/guards.py writes the code, and says what these mean.
enum Read { DICT, SEQUENCE, NAMESPACE, ITEM, ATTRIBUTE, CALL, SETTING, ADDRESS };
enum Test { IS, EQUALS, EMPTY, DISTINCT, TYPED, SAME, ANY };
constexpr int TEST_BITS = 3, TEST_MASK = 7;

// Until Python 3.13, each change to a dict gives it a number that no dict has had (PEP 509).
uint64_t version_of(PyObject* dict) {
  return Py_Version < 0x030d0000 ? reinterpret_cast<const uint64_t*>(dict)[3] : 0;
}

// A dict's length is where a list has its own.
bool is_empty(PyObject* container) { return !Py_SIZE(container) || !PyObject_Size(container); }

bool equal(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_Check(a)) {  // 0.0 is not -0.0, and NaN is itself
    const double x = PyFloat_AsDouble(a), y = PyFloat_AsDouble(b);
    return !std::memcmp(&x, &y, sizeof x);
  }
  if (PyTuple_Check(a)) {
    if (PyTuple_Size(a) != PyTuple_Size(b)) return false;
    for (Py_ssize_t n = 0; n < PyTuple_Size(a); ++n)
      if (!equal(PyTuple_GetItem(a, n), PyTuple_GetItem(b, n))) return false;
    return true;
  }
  const int result = PyObject_RichCompareBool(a, b, Py_EQ);
  return result < 0 ? throw PythonError{} : result;
}

class AddressSet {
 public:
  explicit AddressSet(size_t count) {
    while (size_t(1) << bits < 4 * count) ++bits;
    slots.resize(size_t(1) << bits);
  }

  bool insert(const void* address) {
    size_t slot = uintptr_t(address) * 0x9E3779B97F4A7C15ull >> (64 - bits);
    for (; slots[slot]; slot = (slot + 1) & (slots.size() - 1))
      if (slots[slot] == address) return false;
    slots[slot] = address;
    return true;
  }

 private:
  int bits = 2;
  std::vector<const void*> slots;
};

class Matcher {
 public:
  const int32_t* at;

  Matcher(const int32_t* code, uint64_t* notes, PyObject* const* constants, PyObject* root)
      : at(code + 1), code(code), notes(notes), constants(constants), distinct(code[0]) {
    loaded.reserve(code[0]);
    loaded.push_back(Py_NewRef(root));
  }

  ~Matcher() {
    for (PyObject* object : loaded) Py_DECREF(object);
  }

  bool step() {
    const int32_t read = at[0], source = at[1], operand = at[2];
    at += 3;
    PyObject* owner = source < 0 ? constants[~source] : loaded[source];
    switch (Read(read)) {
      case DICT: return test_dict(owner, operand);
      case SEQUENCE: return test_sequence(owner, operand);
      case NAMESPACE: return test_new(PyObject_GenericGetDict(owner, nullptr));
      case ITEM: return test_item(owner, constants[operand]);
      case ATTRIBUTE: return test_new(PyObject_GetAttr(owner, constants[operand]));
      case CALL: return test_new(PyObject_CallFunctionObjArgs(constants[operand], owner, nullptr));
      case SETTING: return test_new(PyObject_CallNoArgs(owner));
      case ADDRESS: return distinct.insert(PyLong_AsVoidPtr(owner));
    }
    fail(PyExc_ValueError, "malformed guards");
  }

  PyObject* take_loaded() {
    PyObject* list = checked(PyList_New(loaded.size()));
    for (size_t n = 0; n < loaded.size(); ++n) PyList_SetItem(list, n, loaded[n]);
    loaded.clear();
    return list;
  }

 private:
  const int32_t* code;
  uint64_t* notes;  // a word for each of the code's
  PyObject* const* constants;
  std::vector<PyObject*> loaded;
  AddressSet distinct;

  [[gnu::always_inline]] inline bool test(PyObject* value) {
    const int32_t word = *at++, operand = word >> TEST_BITS;
    const Test kind = Test(word & TEST_MASK);
    if (kind <= EQUALS)
      return value == constants[operand] || (kind == EQUALS && equal(value, constants[operand]));
    if (kind == SAME) return value == loaded[operand];
    if (kind == ANY) return true;
    if (reinterpret_cast<PyObject*>(Py_TYPE(value)) != constants[operand]) return false;
    if (kind == EMPTY) return is_empty(value);
    if (kind == DISTINCT && !distinct.insert(value)) return false;
    loaded.push_back(Py_NewRef(value));
    return true;
  }

  // The first constant stands for whatever is absent.
  bool test_new(PyObject* value) {
    if (!value) {
      if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw PythonError{};
      PyErr_Clear();
      return test(constants[0]);
    }
    const std::unique_ptr<PyObject, void (*)(PyObject*)> owned(value, Py_DecRef);
    return test(value);
  }

  // A dict that passed before and has not changed still holds the same objects. So only those that
  // are not constants are tested again. The notes have its version, their count, and for each its
  // test's place and its address.
  bool test_dict(PyObject* dict, Py_ssize_t size) {
    if (!PyDict_Check(dict) || Py_SIZE(dict) != size) return false;
    const int32_t* const tests = at;
    uint64_t* const note = notes + (tests - 3 - code);
    const uint64_t version = version_of(dict);
    if (version && note[0] == version) {
      for (const uint64_t *next = note + 2, *end = next + 2 * note[1]; next < end; next += 2) {
        at = tests + next[0];
        if (!test(reinterpret_cast<PyObject*>(next[1]))) return false;
      }
      at = tests + 2 * size;
      return true;
    }
    std::vector<uint64_t> varying;
    PyObject* pair[2];
    for (Py_ssize_t position = 0, left = size; left--;) {
      if (!PyDict_Next(dict, &position, &pair[0], &pair[1])) return false;
      for (PyObject* member : pair) {
        if (const int kind = *at & TEST_MASK; kind > EQUALS && kind != ANY)
          varying.insert(varying.end(), {uint64_t(at - tests), uintptr_t(member)});
        if (!test(member)) return false;
      }
    }
    if (Py_ssize_t(varying.size()) <= 2 * size) {
      note[0] = version, note[1] = varying.size() / 2;
      std::copy(varying.begin(), varying.end(), note + 2);
    }
    return true;
  }

  // The notes have the dict's version and the value's address.
  bool test_item(PyObject* dict, PyObject* key) {
    uint64_t* const note = notes + (at - 3 - code);
    const uint64_t version = version_of(dict);
    if (version && note[0] == version) return test(reinterpret_cast<PyObject*>(note[1]));
    PyObject* value = PyDict_GetItemWithError(dict, key);
    if (!value && PyErr_Occurred()) return test_new(nullptr);
    note[0] = version, note[1] = uintptr_t(value ? value : constants[0]);
    return test_new(Py_XNewRef(value));
  }

  bool test_sequence(PyObject* sequence, Py_ssize_t size) {
    const auto item = PyTuple_Check(sequence) ? PyTuple_GetItem : PyList_GetItem;
    if (Py_SIZE(sequence) != size) return false;
    for (Py_ssize_t n = 0; n < size; ++n)
      if (!test(checked(item(sequence, n)))) return false;
    return true;
  }
};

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

PyObject* match_guards(PyObject*, PyObject* args) {
  return guarded([&] {
    const char* bytes;
    Py_ssize_t size;
    PyObject *notes, *constants, *root;
    if (!PyArg_ParseTuple(args, "y#YO!O", &bytes, &size, &notes, &PyTuple_Type, &constants, &root))
      throw PythonError{};
    if (PyByteArray_Size(notes) != 2 * size) fail(PyExc_ValueError, "malformed guards");
    const int32_t *code = reinterpret_cast<const int32_t*>(bytes), *end = code + size / 4;
    // A tuple's members follow its fixed part. A call for each of them would double the time.
    static const Py_ssize_t fixed_bytes = as_int(
        own(PyObject_GetAttrString(reinterpret_cast<PyObject*>(&PyTuple_Type), "__basicsize__"))
            .get());
    const char* members = reinterpret_cast<const char*>(constants) + fixed_bytes;
    Matcher matcher(code, reinterpret_cast<uint64_t*>(PyByteArray_AsString(notes)),
                    reinterpret_cast<PyObject* const*>(members), root);
    while (matcher.at < end)
      if (!matcher.step()) return PyLong_FromSsize_t(matcher.at - code - 1);
    return matcher.take_loaded();
  });
}

PyObject* hash_signature(PyObject*, PyObject* args) {
  return guarded([&] {
    Signature signature;
    signature.tensor_type = reinterpret_cast<PyTypeObject*>(checked(PyTuple_GetItem(args, 0)));
    signature.module_type = reinterpret_cast<PyTypeObject*>(checked(PyTuple_GetItem(args, 1)));
    for (Py_ssize_t n = 2; n < PyTuple_Size(args); ++n) signature.add(PyTuple_GetItem(args, n), 0);
    return Py_BuildValue("KK", signature.kind, signature.sizes);
  });
}
