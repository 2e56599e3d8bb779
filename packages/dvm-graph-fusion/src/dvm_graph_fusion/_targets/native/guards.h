// Checks Python objects against what a recording of fuse() saw. Both functions keep no state.
#pragma once
#include "python_objects.h"

// (code, constants, root): the objects that the code loaded, or the number of the entry that failed.
PyObject* match_guards(PyObject*, PyObject* args);

// (tensor type, module type, *values): a hash without the tensors' sizes, and one with them.
PyObject* hash_signature(PyObject*, PyObject* args);
