// The Python binding. Its caller, kvpack/backends/cpu.py, keeps alive all the memory that it names.
//
// It uses CPython's stable ABI directly, so one wheel serves every Python from 3.10 on with no package beside it.
// Tensors arrive as addresses: converting one through DLPack costs several microseconds, which a step cannot spare.
#include <Python.h>

#include <exception>
#include <stdexcept>

#include "linear/binding.h"
#include "operations.h"
#include "parallel.h"

namespace kvpack {
namespace {

struct PythonError {};  // the interpreter already knows which

struct BoundCache {
  const Kernels* kernels;
  PagedKV kv;
};

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// Reads the numbers of a tuple in order.
class Fields {
 public:
  explicit Fields(PyObject* tuple) : tuple_(tuple) {}

  PyObject* object() { return checked<PyObject*>(PyTuple_GetItem(tuple_, next_++), nullptr); }
  int64_t integer() { return checked<int64_t>(PyLong_AsLongLong(object()), -1); }
  float real() { return static_cast<float>(checked(PyFloat_AsDouble(object()), -1.0)); }
  const char* text() { return checked<const char*>(PyUnicode_AsUTF8AndSize(object(), nullptr), nullptr); }

  int32_t int32() {
    const int64_t number = integer();
    require(number == static_cast<int32_t>(number), "A number does not fit in 32 bits.");
    return static_cast<int32_t>(number);
  }

  template <class T>
  T* address() {
    return static_cast<T*>(checked<void*>(PyLong_AsVoidPtr(object()), nullptr));
  }

  Format format() {
    const int64_t code = integer();
    require(code >= 0 && code <= static_cast<int>(Format::kPack2), "Unknown format code.");
    return static_cast<Format>(code);
  }

  // An instruction set, by name.
  const Kernels* kernels() {
    const Kernels* found = find_kernels(text());
    require(found, "This processor cannot run that instruction set.");
    return found;
  }

  // None, or (address, type, shape, strides).
  Tensor tensor() {
    PyObject* const description = object();
    Tensor tensor{};
    if (description == Py_None) return tensor;
    Fields parts(description);
    tensor.data = parts.address<uint8_t>();
    tensor.type = parts.format();
    Fields shape(parts.object()), strides(parts.object());
    for (int64_t* size : {&tensor.batch, &tensor.heads, &tensor.tokens, &tensor.width}) *size = shape.integer();
    for (int64_t* stride : {&tensor.batch_stride, &tensor.head_stride, &tensor.token_stride}) {
      *stride = strides.integer() * (code_bits(tensor.type) / 8);
    }
    require(strides.integer() == 1, "A tensor's last axis must be dense.");
    return tensor;
  }

  // The fields of a Pool in order, and then the bytes that its pages have.
  Pool pool(bool keys) {
    Fields parts(object());
    const Pool pool{parts.format(),  parts.int32(),   parts.address<uint8_t>(), parts.integer(),
                    parts.integer(), parts.integer(), parts.address<float>(),   parts.tensor()};
    require(pool.width > 0 && pool.width <= kMaxWidth, "A pool's width must be from 16 to 512.");
    require(parts.integer() == page_bytes(pool.format, pool.width, keys), "A pool has the wrong page_bytes.");
    return pool;
  }

 private:
  template <class T>
  static T checked(T result, T failure) {
    if (result == failure && PyErr_Occurred()) throw PythonError{};
    return result;
  }

  PyObject* const tuple_;
  Py_ssize_t next_ = 0;
};

class ReleasedGil {
 public:
  ~ReleasedGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

constexpr const char* kCapsuleName = "kvpack.BoundCache";

BoundCache* bound_cache(PyObject* capsule) {
  return static_cast<BoundCache*>(PyCapsule_GetPointer(capsule, kCapsuleName));
}

PyObject* can_run(Fields arguments) { return PyBool_FromLong(find_kernels(arguments.text()) != nullptr); }

PyObject* share_threads(Fields arguments) {
  run_team = reinterpret_cast<RunTeam>(arguments.address<void>());
  return Py_NewRef(Py_None);
}

// Braces evaluate their elements in order, so each of these functions reads its arguments as _native.pyi lists them.

PyObject* bind(Fields arguments) {
  const BoundCache bound{arguments.kernels(),
                         {arguments.pool(true), arguments.pool(false), arguments.int32(), arguments.int32(),
                          arguments.int32(), arguments.address<int32_t>(), arguments.address<Span>(),
                          arguments.address<float>(), arguments.address<float>()}};
  require(bound.kv.kv_heads > 0, "A cache needs at least one KV head.");
  return PyCapsule_New(new BoundCache(bound), kCapsuleName, [](PyObject* capsule) { delete bound_cache(capsule); });
}

PyObject* run_call(Fields arguments) {
  const BoundCache* const bound = bound_cache(arguments.object());
  if (!bound) throw PythonError{};
  const Call call{
      bound->kv,
      arguments.tensor(),
      arguments.tensor(),
      arguments.tensor(),
      arguments.tensor(),
      arguments.address<float>(),
      {arguments.real(), arguments.real(), arguments.int32(), arguments.int32(), arguments.address<float>()},
      arguments.integer() != 0};
  {
    const int threads = arguments.int32();
    const ReleasedGil released;
    run(*bound->kernels, call, threads);
  }
  return Py_NewRef(Py_None);
}

// Each part is one task, and its streams are equal pieces of it.
PyObject* read_memory(Fields arguments) {
  const Kernels* const kernels = arguments.kernels();
  const uint8_t* const data = arguments.address<uint8_t>();
  const int parts = arguments.int32(), part_bytes = arguments.int32();
  const int streams = arguments.int32(), threads = arguments.int32();
  require(parts > 0 && threads > 0, "Reading memory needs a part and a thread.");
  require(streams > 0 && part_bytes % (64 * streams) == 0, "Each stream must be a whole number of 64-byte lines.");
  std::atomic<uint32_t> checksum{0};
  for_each_task(parts, threads, 0, [&](size_t i, void*) {
    checksum ^= kernels->read_memory(data + i * part_bytes, part_bytes / streams, streams);
  });
  return PyLong_FromUnsignedLong(checksum);
}

template <PyObject* (*kFunction)(Fields)>
PyObject* exported(PyObject*, PyObject* arguments) {
  try {
    return kFunction(Fields(arguments));
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception&) {  // nothing else here can fail but an allocation
    PyErr_NoMemory();
  }
  return nullptr;
}

PyMethodDef functions[] = {{"can_run", exported<can_run>, METH_VARARGS, nullptr},
                           {"share_threads", exported<share_threads>, METH_VARARGS, nullptr},
                           {"bind", exported<bind>, METH_VARARGS, nullptr},
                           {"run", exported<run_call>, METH_VARARGS, nullptr},
                           {"read_memory", exported<read_memory>, METH_VARARGS, nullptr},
                           {}};
PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_linear_functions)}, {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, functions, slots, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace kvpack

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&kvpack::module); }
