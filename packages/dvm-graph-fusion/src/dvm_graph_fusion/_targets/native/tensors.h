// What torch knows of a Python tensor, and where its memory is.
#pragma once
#include "python_objects.h"  // Python's header must come first
#include "devices.h"

extern PyObject* reinterpret_tensor;

bool is_plain_tensor(PyObject* object);
TensorHandle handle_of(PyObject* tensor);
// Asks the processor for what torch knows of a tensor.
void prefetch_tensor(PyObject* tensor);

// The module's functions, which module.cpp describes.
PyObject* link_libraries(PyObject*, PyObject* args);
PyObject* overlaps(PyObject*, PyObject* args);
PyObject* addresses(PyObject*, PyObject* tensors);
