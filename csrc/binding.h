// Reads the arguments of a call from Python, and checks all that can be told from each one alone.
//
// This is CPython's stable ABI, so one wheel serves every Python from 3.10 on with no package beside it.
#pragma once

#include <Python.h>

#include <initializer_list>
#include <type_traits>
#include <vector>

#include "dlpack.h"
#include "isa.h"
#include "require.h"

namespace kvpack {

struct PythonError {};  // the interpreter already knows which

// How to see into a torch tensor. `exchange_api` is None before torch 2.10, which leaves the slower `to_dlpack`.
void view_tensors_with(PyObject* exchange_api, PyObject* to_dlpack);

// A torch tensor on the cpu with a dense last axis. Its memory stays the caller's.
struct Array {
  uint8_t* data;
  dlpack::Type type;
  int64_t shape[4], strides[4];  // in elements
};

// Reads the items of a tuple in order. Braces evaluate from left to right, and the arguments of a function do not.
class Fields {
 public:
  explicit Fields(PyObject* tuple) : tuple_(tuple) {}

  PyObject* object() { return checked<PyObject*>(PyTuple_GetItem(tuple_, next_++), nullptr); }
  int64_t integer() { return checked<int64_t>(PyLong_AsLongLong(object()), -1); }
  int32_t int32();
  float real() { return static_cast<float>(checked(PyFloat_AsDouble(object()), -1.0)); }
  const char* text() { return checked<const char*>(PyUnicode_AsUTF8AndSize(object(), nullptr), nullptr); }

  // Passes over the next item if it is None.
  bool skip_none();

  template <class T>
  T* address() {
    return static_cast<T*>(checked<void*>(PyLong_AsVoidPtr(object()), nullptr));
  }

  // An instruction set, by name.
  const Kernels* kernels();

  // A tensor of this type, with up to 4 axes.
  Array array(const char* name, dlpack::Type type, int axes);

  // None, or a float tensor [batch, heads, tokens, width].
  Tensor tensor(const char* name);

  // None, or a dense tensor of float or int32_t. It is never copied to make it fit, since writes would be lost.
  template <class T>
  T* dense(const char* name, std::initializer_list<int64_t> shape) {
    return static_cast<T*>(dense(name, std::is_same_v<T, float> ? dlpack::kFloat32 : dlpack::kInt32, shape));
  }

  // An AttentionOptions.
  Options options(int64_t query_heads, int key_width);

 private:
  void* dense(const char* name, dlpack::Type type, std::initializer_list<int64_t> shape);

  template <class T>
  static T checked(T result, T failure) {
    if (result == failure && PyErr_Occurred()) throw PythonError{};
    return result;
  }

  PyObject* const tuple_;
  Py_ssize_t next_ = 0;
};

// A PagedKV that was checked once for many calls. kvpack/backends/cpu.py keeps alive the memory that it names.
struct BoundCache {
  const Kernels* kernels;
  std::vector<HeadLayout> key_heads, value_heads;
  PagedKV kv;
};

PyObject* bind_cache(Fields arguments);
// What `bind_cache` returned.
const BoundCache& bound_cache(PyObject* capsule);

class ReleasedGil {
 public:
  ~ReleasedGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

// For a table of METH_VARARGS functions.
template <PyObject* (*kFunction)(Fields)>
PyObject* exported(PyObject*, PyObject* arguments) {
  try {
    return kFunction(Fields(arguments));
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::overflow_error& error) {
    PyErr_SetString(PyExc_OverflowError, error.what());
  } catch (const std::exception&) {  // nothing else here can fail but an allocation
    PyErr_NoMemory();
  }
  return nullptr;
}

}  // namespace kvpack
