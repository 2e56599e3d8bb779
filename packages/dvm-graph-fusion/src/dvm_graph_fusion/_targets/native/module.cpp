// The extension as Python sees it.
#include "cpu_builds.h"
#include "guards.h"
#include "launcher.h"
#include "tensors.h"

#include <cstring>

namespace {

PyObject* select_machine(PyObject*, PyObject* name) {
  const char* text = PyUnicode_AsUTF8AndSize(name, nullptr);
  return text ? PyBool_FromLong(select_cpu_machine(text)) : nullptr;
}

PyObject* verify(PyObject*, PyObject* args) {
  return guarded([&] {
    const char* bytes;
    Py_ssize_t size;
    int for_cuda;
    PyObject* lengths;
    if (!PyArg_ParseTuple(args, "y#pO!", &bytes, &size, &for_cuda, &PyList_Type, &lengths))
      throw PythonError{};
    if (size != sizeof(Kernel)) fail(PyExc_ValueError, "malformed bytecode: wrong length");
    std::vector<Int> extents;
    for (Py_ssize_t n = 0; n < PyList_Size(lengths); ++n)
      extents.push_back(as_int(PyList_GetItem(lengths, n)));
    Kernel kernel;
    std::memcpy(&kernel, bytes, size);
    const std::string problem = prepare(kernel, for_cuda, extents);
    if (!problem.empty()) fail(PyExc_ValueError, "malformed bytecode: " + problem);
    CudaKernel decoded;
    const std::string text =
        for_cuda ? specialization(decoded, decode_for_cuda(kernel, decoded)) : "";
    return PyUnicode_FromString(text.c_str());
  });
}

PyMethodDef functions[] = {
    {"link", link_libraries, METH_VARARGS,
     "Finds torch's functions. Returns the probe tensor's address."},
    {"select_machine", select_machine, METH_O, "Picks a CPU build by name, if it can run here."},
    {"install_cpu_build", install_cpu_build, METH_VARARGS, "Gives a form its machine code."},
    {"forget_cpu_builds", forget_cpu_builds, METH_NOARGS, "Makes every kernel cold again."},
    {"set_hot_work", set_hot_work, METH_O, "Sets what makes a kernel hot. Returns the old value."},
    {"count_built_launches", count_built_launches, METH_NOARGS, "How many CPU builds have run."},
    {"cpu_function", cpu_function, METH_VARARGS, "The address of a CPU machine's function, or 0."},
    {"overlaps", overlaps, METH_VARARGS, "Whether a written tensor shares memory with another."},
    {"addresses", addresses, METH_O, "Where each of some tensors starts."},
    {"make_guards", make_guards, METH_VARARGS, "Loads the code of a recording's guards."},
    {"match_guards", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(match_guards)),
     METH_FASTCALL, "Checks Python objects against a recording's."},
    {"count_shortcuts", count_shortcuts, METH_O, "How many matches have taken the shortcut."},
    {"call_untraced", call_untraced, METH_VARARGS, "Calls a function that sys.settrace misses."},
    {"hash_signature", hash_signature, METH_VARARGS, "Hashes a call's arguments."},
    {"verify", verify, METH_VARARGS,
     "Checks bytecode. For CUDA, returns what would specialize it."},
    {}};

PyModuleDef module_definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  return guarded([] {
    const Object module = own(PyModule_Create(&module_definition));
    add_launcher(module.get());
    if (PyModule_AddIntConstant(module.get(), "TABLES_DIGEST", TABLES_DIGEST)) throw PythonError{};
    return Py_NewRef(module.get());
  });
}
