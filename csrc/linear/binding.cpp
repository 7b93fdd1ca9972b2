// A token takes hundreds of these calls, each with cold caches, so they take plain numbers and build no tuple.
#include "linear/binding.h"

#include <algorithm>
#include <string_view>

#include "isa.h"
#include "linear/product.h"
#include "parallel.h"

namespace kvpack {

namespace portable {
extern const LinearKernels kLinearKernels;
}
namespace avx2 {
extern const LinearKernels kLinearKernels;
}
namespace avx512 {
extern const LinearKernels kLinearKernels;
}
namespace neon {
extern const LinearKernels kLinearKernels;
}

namespace {

constexpr int kMostMatrices = 8;
// A task starts its streams cold, so tasks are long. Less than the smaller size is not worth another thread.
constexpr int64_t kTaskWeights = 1 << 20, kLeastSharedWeights = 1 << 14;

const LinearKernels& linear_kernels([[maybe_unused]] std::string_view isa) {
#ifdef KVPACK_HAS_AVX2
  if (isa == "avx512") return avx512::kLinearKernels;
  if (isa == "avx2") return avx2::kLinearKernels;
#endif
#ifdef KVPACK_HAS_NEON
  if (isa == "neon") return neon::kLinearKernels;
#endif
  return portable::kLinearKernels;
}

// The products' columns lie end to end, and each task takes an equal share of them all.
void multiply_all(Multiply multiply, const Product* products, int count, int threads) {
  const int64_t columns = products[0].out_stride, weights = columns * products[0].depth;
  const int64_t tasks = weights < kLeastSharedWeights ? 1 : threads * (1 + weights / (threads * kTaskWeights));
  for_each_task(tasks, threads, 0, [&](int64_t task, void*) {
    int64_t first = columns * task / tasks, last = columns * (task + 1) / tasks;
    for (const Product* product = products; product < products + count; product++) {
      multiply(*product, std::max<int64_t>(first, 0), std::min(last, product->columns));
      first -= product->columns, last -= product->columns;
    }
  });
}

PyObject* find_multiply(PyObject*, PyObject* arguments) {
  const char* isa;
  int bfloat16;
  if (!PyArg_ParseTuple(arguments, "sp", &isa, &bfloat16)) return nullptr;
  if (!find_kernels(isa)) return PyErr_Format(PyExc_ValueError, "This processor cannot run %s.", isa);
  const LinearKernels& kernels = linear_kernels(isa);
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(bfloat16 ? kernels.bfloat16 : kernels.float16));
}

PyObject* multiply(PyObject*, PyObject* const* arguments, Py_ssize_t given) {
  constexpr int kShared = 6, kForEach = 3;
  const int count = (given - kShared) / kForEach;
  if (count < 1 || count > kMostMatrices || given != kShared + count * kForEach) {
    return PyErr_Format(PyExc_ValueError, "multiply() takes from 1 to %d matrices.", kMostMatrices);
  }
  int64_t numbers[kShared + kMostMatrices * kForEach];
  for (int i = 0; i < given; i++) {
    if ((numbers[i] = PyLong_AsLongLong(arguments[i])) < 0) {
      return PyErr_Occurred() ? nullptr : PyErr_Format(PyExc_ValueError, "multiply() takes no negative numbers.");
    }
  }
  const auto kernel = reinterpret_cast<Multiply>(numbers[0]);
  const int threads = std::max<int>(numbers[1], 1);
  const auto* const x = reinterpret_cast<const float*>(numbers[2]);
  auto* const out = reinterpret_cast<float*>(numbers[3]);
  const int64_t rows = numbers[4], depth = numbers[5];

  Product products[kMostMatrices];
  int64_t columns = 0;
  for (int i = 0; i < count; i++) {
    const int64_t* const matrix = numbers + kShared + i * kForEach;
    const auto* const weights = reinterpret_cast<const uint16_t*>(matrix[0]);
    products[i] = {x, weights, reinterpret_cast<const float*>(matrix[1]), out + columns, rows, depth, matrix[2], 0};
    columns += matrix[2];
  }
  for (int i = 0; i < count; i++) products[i].out_stride = columns;

  PyThreadState* const state = PyEval_SaveThread();
  multiply_all(kernel, products, count, threads);
  PyEval_RestoreThread(state);
  return Py_NewRef(Py_None);
}

PyMethodDef functions[] = {
    {"find_multiply", find_multiply, METH_VARARGS, nullptr},
    {"multiply", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(multiply)), METH_FASTCALL, nullptr},
    {}};

}  // namespace

int add_linear_functions(PyObject* module) { return PyModule_AddFunctions(module, functions); }

}  // namespace kvpack
