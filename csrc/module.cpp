// The functions of kvpack._native. Each reads its arguments in the order in which _native.pyi lists them.
#include "binding.h"
#include "latent/entry.h"
#include "linear/binding.h"
#include "operations.h"
#include "parallel.h"

namespace kvpack {
namespace {

PyObject* can_run(Fields arguments) { return PyBool_FromLong(find_kernels(arguments.text()) != nullptr); }

PyObject* share_threads(Fields arguments) {
  run_team = reinterpret_cast<RunTeam>(arguments.address<void>());
  return Py_NewRef(Py_None);
}

PyObject* set_tensor_viewers(Fields arguments) {
  PyObject* const exchange_api = arguments.object();
  view_tensors_with(exchange_api, arguments.object());
  return Py_NewRef(Py_None);
}

PyObject* run_call(Fields arguments) {
  const BoundCache& bound = bound_cache(arguments.object());
  const Tensor q = arguments.tensor("q");
  const Call call{bound.kv,
                  q,
                  arguments.tensor("k"),
                  arguments.tensor("v"),
                  arguments.tensor("out"),
                  arguments.dense<float>("lse", {q.batch, q.heads, q.tokens}),
                  arguments.options(q.heads, bound.kv.keys.width),
                  arguments.integer() != 0};
  {
    const int threads = arguments.int32();
    const ReleasedGil released;
    run(*bound.kernels, call, threads);
  }
  return Py_NewRef(Py_None);
}

PyObject* unevenness(Fields arguments) {
  const BoundCache& bound = bound_cache(arguments.object());
  const PagedKV& kv = bound.kv;
  const int slot = arguments.int32(), page = arguments.int32();
  const Tensor& rows = kv.keys.exact;
  const bool whole = rows.heads == kv.kv_heads && rows.tokens == kExactRows && rows.width == kv.keys.width;
  require(whole && (kv.balance || kv.frozen.balance), "The keys need all their exact rows, and a balance.");
  require_within("The slot", slot, 0, rows.batch - 1);
  require_within("The page", page, 0, INT32_MAX / kPageTokens - 1);
  const float* balance = kv.frozen.balance ? kv.frozen.balance : kv.balance + slot * rows.heads * rows.width;
  float most = 0;
  for (int head = 0; head < kv.kv_heads && most == most; head++, balance += rows.width) {
    if (const float own = bound.kernels->unevenness(kv.keys, slot, head, page, balance); !(own <= most)) most = own;
  }
  return PyFloat_FromDouble(most);
}

// Each row is one task, and its streams are equal pieces of it.
PyObject* read_memory(Fields arguments) {
  const Kernels* const kernels = arguments.kernels();
  const Array memory = arguments.array("The memory to read", dlpack::kUint8, 2);
  const int streams = arguments.int32(), threads = arguments.int32();
  const int64_t row_bytes = memory.shape[1];
  require(memory.data && threads > 0, "Reading memory needs some, and a thread.");
  require(streams > 0 && row_bytes % (int64_t{64} * streams) == 0,
          "Each stream must be a whole number of 64-byte lines.");
  std::atomic<uint32_t> checksum{0};
  for_each_task(memory.shape[0], threads, 0, [&](size_t i, void*) {
    checksum ^= kernels->read_memory(memory.data + i * memory.strides[0], row_bytes / streams, streams);
  });
  return PyLong_FromUnsignedLong(checksum);
}

PyMethodDef functions[] = {{"can_run", exported<can_run>, METH_VARARGS, nullptr},
                           {"share_threads", exported<share_threads>, METH_VARARGS, nullptr},
                           {"view_tensors_with", exported<set_tensor_viewers>, METH_VARARGS, nullptr},
                           {"bind", exported<bind_cache>, METH_VARARGS, nullptr},
                           {"run", exported<run_call>, METH_VARARGS, nullptr},
                           {"run_latent", exported<run_latent_call>, METH_VARARGS, nullptr},
                           {"unevenness", exported<unevenness>, METH_VARARGS, nullptr},
                           {"read_memory", exported<read_memory>, METH_VARARGS, nullptr},
                           {}};
PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_linear_functions)}, {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, functions, slots, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace kvpack

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&kvpack::module); }
