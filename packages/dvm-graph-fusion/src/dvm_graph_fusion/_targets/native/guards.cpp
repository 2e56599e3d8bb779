#include "guards.h"

#include "guard_shortcut.h"
#include "tensors.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>

// Public since Python 3.11, though not in its stable ABI.
extern "C" void PyThreadState_EnterTracing(PyThreadState*);
extern "C" void PyThreadState_LeaveTracing(PyThreadState*);

namespace {

// _routes/fuse/record/guards.py writes the code, and says what these mean.
enum Read { DICT, SEQUENCE, NAMESPACE, ITEM, ATTRIBUTE, CALL, SETTING, ADDRESS, STEADY };
enum Test { IS, EQUALS, EMPTY, DISTINCT, TYPED, SAME, ANY };
constexpr int TEST_BITS = 3, TEST_MASK = 7, FIELD_BITS = 6, FIELD_MASK = 63;

// Until Python 3.13, each change to a dict gives it a number that no dict has had (PEP 509). Only
// those versions have shortcuts, so only their objects' layouts matter here.
const bool HAS_VERSIONS = Py_Version < 0x030d0000;
constexpr int TYPE_WORD = 1, SIZE_WORD = 2, VERSION_WORD = 3, ITEMS_WORD = 3;

const Word* word_of(const void* object, int number) {
  return static_cast<const Word*>(object) + number;
}

Word version_of(PyObject* dict) { return HAS_VERSIONS ? *word_of(dict, VERSION_WORD) : 0; }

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

// It holds no reference, so Python's collector need not see it.
struct Guards {
  std::vector<int32_t> code, wanted;
  std::vector<Word> notes;  // one for each word of the code
  size_t tensor_count;
  std::shared_ptr<Shortcut> shortcut;
  Restless restless;
};

class Matcher {
 public:
  Matcher(Guards& guards, PyObject* const* constants, PyObject* root)
      : guards(guards), code(guards.code.data()), at(code + 1), constants(constants) {
    loaded.resize(code[0]);
    owned.reserve(guards.wanted.size() + 32);
    load(root);
  }

  ~Matcher() {
    for (PyObject* object : owned) Py_DECREF(object);
  }

  bool matches() {
    const int32_t* const end = code + guards.code.size();
    while (*at != STEADY)
      if (!step()) return false;
    const int32_t *anchors = at + 3, *anchors_end = anchors + at[2];
    at = anchors_end;
    // Another thread may replace it while an instruction runs Python.
    const std::shared_ptr<Shortcut> old = guards.shortcut;
    const Word* changed = nullptr;
    if (old && old->applies(loaded, distinct, changed)) return finish(*old);

    if (HAS_VERSIONS && !guards.restless.is_full()) {
      lesson = std::make_shared<Shortcut>(loaded.size());
      if (!guards.restless.has(nullptr))
        for (const int32_t* slot = anchors; slot < anchors_end; ++slot)
          lesson->anchor(*slot, loaded[*slot]);
    }
    while (at < end)
      if (!(lesson ? learn_step() : step())) return false;
    if (lesson) lesson->complete(guards.wanted);
    if (old && !old->has_paid()) guards.restless.blame(changed);
    guards.shortcut = lesson;
    return true;
  }

  Py_ssize_t failed_at() const { return at - code - 1; }

  PyObject* wanted(size_t first, size_t end) const {
    PyObject* tuple = checked(PyTuple_New(end - first));
    for (size_t n = first; n < end; ++n)
      PyTuple_SetItem(tuple, n - first, Py_NewRef(loaded[guards.wanted[n]]));
    return tuple;
  }

 private:
  Guards& guards;
  const int32_t *code, *at;
  PyObject* const* constants;
  std::vector<PyObject*> loaded, owned;
  int32_t next_slot = 0;
  AddressSet distinct;
  const AddressSet* steady_distinct = nullptr;
  std::shared_ptr<Shortcut> lesson;
  bool is_factual = false;  // so far, the lesson's facts say all that this instruction checks

  bool finish(Shortcut& shortcut) {
    ++shortcut.hits;
    std::copy(shortcut.steady.begin() + next_slot, shortcut.steady.end(),
              loaded.begin() + next_slot);
    for (const int32_t slot : shortcut.held) owned.push_back(Py_NewRef(loaded[slot]));
    steady_distinct = &shortcut.distinct;
    for (const auto& [place, first_slot] : shortcut.rest) {
      at = code + place, next_slot = first_slot;
      if (!step()) return false;
    }
    return true;
  }

  bool learn_step() {
    const int32_t place = at - code, source = at[1];
    const Shortcut::Mark before = lesson->mark(next_slot);
    is_factual = source < 0 || lesson->steady[source];
    if (!step()) return false;
    if (!is_factual) lesson->leave_to_code(before, next_slot, place, source);
    return true;
  }

  bool step() {
    const int32_t read = at[0], source = at[1], operand = at[2];
    at += 3;
    PyObject* owner = source < 0 ? constants[~source] : loaded[source];
    is_factual &= read <= ATTRIBUTE;
    switch (Read(read)) {
      case DICT: return test_dict(owner, operand);
      case SEQUENCE: return test_sequence(owner, operand);
      case NAMESPACE: return test_namespace(owner);
      case ITEM: return test_item(owner, constants[operand]);
      case ATTRIBUTE: return test_attribute(owner, operand);
      case CALL: return test_new(PyObject_CallFunctionObjArgs(constants[operand], owner, nullptr));
      case SETTING: return test_new(PyObject_CallNoArgs(owner));
      case ADDRESS: return is_new(PyLong_AsVoidPtr(owner));
      case STEADY: break;
    }
    fail(PyExc_ValueError, "malformed guards");
  }

  bool is_new(const void* address) {
    return !(steady_distinct && steady_distinct->has(address)) && distinct.insert(address);
  }

  void load(PyObject* value) {
    if (is_factual) lesson->steady[next_slot] = value;
    owned.push_back(Py_NewRef(value));
    loaded[next_slot++] = value;
  }

  void rely_on(const Word* word) {
    if (is_factual && (is_factual = !guards.restless.has(word)))
      lesson->facts.push_back({word, *word});
  }

  // An address stands for a value only if that is a constant: no other is kept alive.
  void rely_on_holder(const Word* word, PyObject* value) {
    if (!is_factual) return;
    const bool is_only_equal = (*at & TEST_MASK) == EQUALS && value != constants[*at >> TEST_BITS];
    is_factual = word && value && *word == Word(value) && !is_only_equal;
    rely_on(word);
  }

  [[gnu::always_inline]] inline bool test(PyObject* value) {
    const int32_t word = *at++, operand = word >> TEST_BITS;
    const Test kind = Test(word & TEST_MASK);
    if (kind <= EQUALS)
      return value == constants[operand] || (kind == EQUALS && equal(value, constants[operand]));
    if (kind == SAME) {
      is_factual = is_factual && lesson->steady[operand];
      return value == loaded[operand];
    }
    if (kind == ANY) return true;
    if (reinterpret_cast<PyObject*>(Py_TYPE(value)) != constants[operand]) return false;
    rely_on(word_of(value, TYPE_WORD));
    if (kind == EMPTY) {
      is_factual &= !Py_SIZE(value);
      rely_on(word_of(value, SIZE_WORD));
      return is_empty(value);
    }
    if (kind == DISTINCT && !is_new(value)) return false;
    if (kind == DISTINCT && is_factual) lesson->distinct_objects.push_back(value);
    load(value);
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

  bool test_attribute(PyObject* owner, int32_t operand) {
    PyObject* value = PyObject_GetAttr(owner, constants[operand >> FIELD_BITS]);
    const int field = operand & FIELD_MASK;
    rely_on_holder(field ? word_of(owner, field) : nullptr, value);
    return test_new(value);
  }

  bool test_namespace(PyObject* owner) {
    static const auto holder_of =
        reinterpret_cast<const Word* (*)(PyObject*)>(dlsym(RTLD_DEFAULT, "_PyObject_GetDictPtr"));
    PyObject* value = PyObject_GenericGetDict(owner, nullptr);
    // Where an int has its dict depends on its value.
    is_factual = is_factual && holder_of && value && !PyLong_Check(owner);
    if (is_factual) rely_on_holder(holder_of(owner), value);
    return test_new(value);
  }

  // A dict that passed before and has not changed still holds the same objects. So only those that
  // are not constants are tested again. The notes have its version, their count, and for each its
  // test's place and its address.
  bool test_dict(PyObject* dict, Py_ssize_t size) {
    if (!PyDict_Check(dict) || Py_SIZE(dict) != size) return false;
    const int32_t* const tests = at;
    Word* const note = &guards.notes[tests - 3 - code];
    const Word version = version_of(dict);
    rely_on(word_of(dict, VERSION_WORD));
    if (version && note[0] == version) {
      for (const Word *next = note + 2, *end = next + 2 * note[1]; next < end; next += 2) {
        at = tests + next[0];
        if (!test(reinterpret_cast<PyObject*>(next[1]))) return false;
      }
      at = tests + 2 * size;
      return true;
    }
    std::vector<Word> varying;
    PyObject* pair[2];
    for (Py_ssize_t position = 0, left = size; left--;) {
      if (!PyDict_Next(dict, &position, &pair[0], &pair[1])) return false;
      for (PyObject* member : pair) {
        if (const int kind = *at & TEST_MASK; version && kind > EQUALS && kind != ANY)
          varying.insert(varying.end(), {Word(at - tests), Word(member)});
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
    Word* const note = &guards.notes[at - 3 - code];
    const Word version = version_of(dict);
    rely_on(word_of(dict, VERSION_WORD));
    if (version && note[0] == version) return test(reinterpret_cast<PyObject*>(note[1]));
    PyObject* value = PyDict_GetItemWithError(dict, key);
    if (!value && PyErr_Occurred()) return is_factual = false, test_new(nullptr);
    note[0] = version, note[1] = Word(value ? value : constants[0]);
    return test_new(Py_XNewRef(value));
  }

  bool test_sequence(PyObject* sequence, Py_ssize_t size) {
    const bool is_tuple = PyTuple_Check(sequence);
    if (Py_SIZE(sequence) != size) return false;
    rely_on(word_of(sequence, SIZE_WORD));
    const Word* items = word_of(sequence, ITEMS_WORD);
    if (is_factual && !is_tuple) {
      rely_on(items);
      items = reinterpret_cast<const Word*>(*items);
    }
    for (Py_ssize_t n = 0; n < size; ++n) {
      PyObject* member = checked((is_tuple ? PyTuple_GetItem : PyList_GetItem)(sequence, n));
      rely_on_holder(items + n, member);
      if (!test(member)) return false;
    }
    return true;
  }
};

std::vector<int32_t> words_in(const char* bytes, Py_ssize_t size) {
  const int32_t* first = reinterpret_cast<const int32_t*>(bytes);
  return {first, first + size / sizeof *first};
}

Guards* guards_in(PyObject* capsule) {
  return static_cast<Guards*>(PyCapsule_GetPointer(capsule, "guards"));
}

// A tuple's members follow its fixed part. A call for each of them would double the time.
PyObject* const* members_of(PyObject* tuple) {
  static const Py_ssize_t fixed_bytes = as_int(
      own(PyObject_GetAttrString(reinterpret_cast<PyObject*>(&PyTuple_Type), "__basicsize__"))
          .get());
  return reinterpret_cast<PyObject* const*>(reinterpret_cast<const char*>(tuple) + fixed_bytes);
}

}  // namespace

PyObject* make_guards(PyObject*, PyObject* args) {
  return guarded([&] {
    const char *code, *wanted;
    Py_ssize_t code_bytes, wanted_bytes, tensor_count;
    if (!PyArg_ParseTuple(args, "y#y#n", &code, &code_bytes, &wanted, &wanted_bytes, &tensor_count))
      throw PythonError{};
    auto guards = std::make_unique<Guards>();
    guards->code = words_in(code, code_bytes), guards->wanted = words_in(wanted, wanted_bytes);
    guards->notes.resize(guards->code.size());
    guards->tensor_count = tensor_count;
    PyObject* capsule = checked(
        PyCapsule_New(guards.get(), "guards", [](PyObject* self) { delete guards_in(self); }));
    guards.release();
    return capsule;
  });
}

PyObject* match_guards(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    Guards* guards = count == 3 && PyTuple_Check(args[1]) ? guards_in(args[0]) : nullptr;
    if (!guards) fail(PyExc_ValueError, "malformed guards");
    Matcher matcher(*guards, members_of(args[1]), args[2]);
    if (!matcher.matches()) return PyLong_FromSsize_t(matcher.failed_at());
    const Object tensors = own(matcher.wanted(0, guards->tensor_count));
    for (size_t n = 0; n < guards->tensor_count; ++n)  // Their layouts are checked next.
      prefetch_tensor(members_of(tensors.get())[n]);
    const Object others = own(matcher.wanted(guards->tensor_count, guards->wanted.size()));
    return PyTuple_Pack(2, tensors.get(), others.get());
  });
}

PyObject* count_shortcuts(PyObject*, PyObject* capsule) {
  const Guards* guards = guards_in(capsule);
  return guards ? PyLong_FromSize_t(guards->shortcut ? guards->shortcut->hits : 0) : nullptr;
}

PyObject* call_untraced(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject* function = checked(PyTuple_GetItem(args, 0));
    const Object rest = own(PyTuple_GetSlice(args, 1, PyTuple_Size(args)));
    PyThreadState* thread = PyThreadState_Get();
    PyThreadState_EnterTracing(thread);
    PyObject* result = PyObject_Call(function, rest.get(), nullptr);
    PyThreadState_LeaveTracing(thread);
    return result;
  });
}
