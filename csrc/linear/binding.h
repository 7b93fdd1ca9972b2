// The linear layers' part of the Python module. Their caller is kvpack/weights/products.py.
#pragma once

#include <Python.h>

namespace kvpack {

int add_linear_functions(PyObject* module);

}  // namespace kvpack
