// Checks Python objects against what a recording of fuse() saw.
#pragma once
#include "python_objects.h"

// (code, notes, constants, root): the objects that the code loaded, or the place where it failed.
// `notes` is a bytearray twice as long as the code, at first of zeros.
PyObject* match_guards(PyObject*, PyObject* args);

// (tensor type, module type, *values): a hash without the tensors' sizes, and one with them.
PyObject* hash_signature(PyObject*, PyObject* args);
