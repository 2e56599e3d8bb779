#pragma once
#include "python_objects.h"

// Gives the module the Launcher type, its error and its limit.
void add_launcher(PyObject* module);
