// Checks Python objects against what a recording of fuse() saw.
#pragma once
#include "python_objects.h"

// (code, wanted, tensor count): the guards. `wanted` has the slots that a match gives, tensors
// first.
PyObject* make_guards(PyObject*, PyObject* args);

// (guards, constants, root): the wanted tensors and the other objects; or the place where it
// failed.
PyObject* match_guards(PyObject*, PyObject* const* args, Py_ssize_t count);

// (function, *args). A trace function sees nothing of it, so it runs at its usual speed.
PyObject* call_untraced(PyObject*, PyObject* args);

// How many matches in a row have taken the shortcut.
PyObject* count_shortcuts(PyObject*, PyObject* guards);

// (tensor type, module type, *values): a hash without the tensors' sizes, and one with them.
PyObject* hash_signature(PyObject*, PyObject* args);
