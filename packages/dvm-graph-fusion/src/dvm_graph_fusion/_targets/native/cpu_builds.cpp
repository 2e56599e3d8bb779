#include "cpu_builds.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

struct FormState {
  const std::string* form;
  Int work = 0;  // since it was last asked for
  CpuBuild build;
};

namespace {

// Work is elements times instructions. A kernel is hot after 8 to 4,096 launches.
constexpr Int LEAST_WORK = 1 << 14, MOST_WORK = 1 << 23;
Int hot_work = 1 << 26;

constexpr size_t MAX_UNUSED_FORMS = 2048;
size_t sweep_at = MAX_UNUSED_FORMS;
Int built_launches = 0;

// Never destroyed, as other threads may launch kernels while the process exits.
auto& forms = *new std::unordered_map<std::string, std::shared_ptr<FormState>>;

void drop_unused_forms() {
  for (auto entry = forms.begin(); entry != forms.end();) {
    const bool is_unused = entry->second.use_count() == 1 && !entry->second->build.function;
    entry = is_unused ? forms.erase(entry) : std::next(entry);
  }
  sweep_at = forms.size() + MAX_UNUSED_FORMS;
}

std::shared_ptr<FormState> state_of(std::string form) {
  if (forms.size() >= sweep_at) drop_unused_forms();
  auto& [key, state] = *forms.try_emplace(std::move(form)).first;
  if (!state) state = std::make_shared<FormState>(FormState{&key});
  return state;
}

std::shared_ptr<FormState> state_for(const CpuMachine& machine, const Kernel& kernel) {
  CpuForm form;
  if (!machine.form_of(kernel, form)) return nullptr;
  form.machine = Int(&machine);
  return state_of({reinterpret_cast<char*>(&form), sizeof form});
}

}  // namespace

CpuBuild CpuBuildFinder::find(const CpuMachine& machine, const Kernel& kernel,
                              PyObject* specialize) {
  if (specialize == Py_None) return {};
  if (std::exchange(known_machine, &machine) != &machine) state = state_for(machine, kernel);
  if (!state) return {};
  if (state->build.function) return ++built_launches, state->build;

  const Int points = std::min(kernel.rows * kernel.loops * kernel.lanes, MOST_WORK);
  state->work += std::clamp(points * kernel.instruction_count, LEAST_WORK, MOST_WORK);
  if (state->work >= hot_work) {
    // It asks again after as much work, since a forked process loses the builds that were waiting.
    state->work = 0;
    own(PyObject_CallFunction(specialize, "y#", state->form->data(), Py_ssize_t(sizeof(CpuForm))));
  }
  return {};
}

PyObject* install_cpu_build(PyObject*, PyObject* args) {
  return guarded([&] {
    const char* form;
    Py_ssize_t size;
    unsigned long long address;
    int slots;
    if (!PyArg_ParseTuple(args, "y#Ki", &form, &size, &address, &slots)) throw PythonError{};
    state_of({form, size_t(size)})->build = {
        reinterpret_cast<decltype(CpuBuild::function)>(address), slots};
    return Py_NewRef(Py_None);
  });
}

PyObject* forget_cpu_builds(PyObject*, PyObject*) {
  for (auto& [form, state] : forms) *state = {&form};
  return Py_NewRef(Py_None);
}

PyObject* set_hot_work(PyObject*, PyObject* work) {
  return guarded([&] { return PyLong_FromLongLong(std::exchange(hot_work, as_int(work))); });
}

PyObject* count_built_launches(PyObject*, PyObject*) { return PyLong_FromLongLong(built_launches); }

PyObject* cpu_function(PyObject*, PyObject* args) {
  return guarded([&] {
    Int address;
    int type;
    const char* name;
    if (!PyArg_ParseTuple(args, "Lsi", &address, &name, &type)) throw PythonError{};
    const CpuMachine& machine = *reinterpret_cast<const CpuMachine*>(address);
    if (name == std::string("apply_op"))
      return PyLong_FromVoidPtr(reinterpret_cast<void*>(machine.apply_op));
    return PyLong_FromVoidPtr(machine.linked_function(name, Type(type)));
  });
}
