// Counts the work of the CPU's kernels, asks for builds of hot ones, and keeps those.
// All of it runs under the GIL.
#pragma once
#include "python_objects.h"  // Python's header must come first
#include "devices.h"

struct FormState;

// Each launch of a plan has one. Launches of the same form share their count and their build.
class CpuBuildFinder {
 public:
  // Counts a launch. `specialize` is CpuBuilds.request, or None.
  CpuBuild find(const CpuMachine& machine, const Kernel& kernel, PyObject* specialize);

 private:
  const CpuMachine* known_machine = nullptr;
  std::shared_ptr<FormState> state;  // null if the kernel is always interpreted
};

PyObject* install_cpu_build(PyObject*, PyObject* args);
PyObject* forget_cpu_builds(PyObject*, PyObject*);
PyObject* set_hot_work(PyObject*, PyObject* work);
PyObject* count_built_launches(PyObject*, PyObject*);
PyObject* cpu_function(PyObject*, PyObject* args);
