#include "binding.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>

#include "pool_layout.h"

namespace kvpack {
namespace {

constexpr const char* kCapsuleName = "kvpack.BoundCache";

const dlpack::ExchangeApi* exchange = nullptr;
PyObject* export_tensor = nullptr;

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

Owned own(PyObject* object) {
  if (!object) throw PythonError{};
  return Owned(object);
}

std::optional<Array> to_array(const dlpack::Tensor& tensor, int axes) {
  if (tensor.device_type != dlpack::kCpu || tensor.axes != axes || !tensor.strides) return {};
  Array array{tensor.data ? tensor.data + tensor.byte_offset : nullptr, tensor.type, {}, {}};
  std::copy_n(tensor.shape, axes, array.shape);
  std::copy_n(tensor.strides, axes, array.strides);
  const bool empty = std::count(array.shape, array.shape + axes, 0);
  const bool dense_rows = array.strides[axes - 1] == 1 || array.shape[axes - 1] == 1;
  return empty || (array.data && dense_rows) ? std::optional(array) : std::nullopt;
}

std::optional<Array> view(PyObject* object, int axes) {
  if (exchange) {
    if (dlpack::Tensor tensor; exchange->view(object, &tensor) == 0) return to_array(tensor, axes);
  } else if (const Owned capsule{PyObject_CallFunctionObjArgs(export_tensor, object, nullptr)}) {
    if (void* tensor = PyCapsule_GetPointer(capsule.get(), "dltensor")) {
      return to_array(*static_cast<dlpack::Tensor*>(tensor), axes);
    }
  }
  PyErr_Clear();  // a tensor without memory, such as one on the meta device
  return {};
}

[[noreturn]] void refuse_tensor(const char* name, const std::string& wanted, PyObject* tensor) {
  const auto attribute = [&](const char* field) { return own(PyObject_GetAttrString(tensor, field)); };
  const Owned shape = own(PySequence_List(attribute("shape").get()));
  const Owned strides = own(PyObject_CallMethod(tensor, "stride", nullptr));
  const Owned kind = own(PyObject_GetAttrString(attribute("__class__").get(), "__name__"));
  PyErr_Format(PyExc_ValueError, "%s must be %s on the cpu, not a %S of %S %S with the strides %S on %S.", name,
               wanted.c_str(), kind.get(), attribute("dtype").get(), shape.get(), strides.get(),
               attribute("device").get());
  throw PythonError{};
}

std::string name_of(dlpack::Type type) {
  return type == dlpack::kFloat32 ? "float32" : type == dlpack::kInt32 ? "int32" : "uint8";
}

// The fields are those of `_Pool` in _native.pyi.
Pool read_pool(Fields fields, bool keys, std::vector<HeadLayout>& heads) {
  MethodFacts method{fields.text(), fields.text(), fields.int32(), {}};
  PyObject* const head_bits = fields.object();
  for (Fields bits(head_bits); static_cast<Py_ssize_t>(method.head_bits.size()) < PyTuple_Size(head_bits);) {
    method.head_bits.push_back(bits.int32());
  }
  const int32_t width = fields.int32();
  const Array pages = fields.array("A pool's pages", dlpack::kUint8, 3);
  heads = lay_out_heads(method, width, keys, {pages.shape[1], pages.strides[1], pages.shape[2]});
  const float* const scale = fields.dense<float>("A pool's scale", {static_cast<int64_t>(heads.size())});
  require(scale, "A pool needs a scale for each KV head.");
  const Tensor exact = fields.tensor("The exact rows");
  return {heads[0].format.family, width, pages.data, pages.shape[0], pages.strides[0], heads.data(), scale, exact};
}

}  // namespace

void view_tensors_with(PyObject* exchange_api, PyObject* to_dlpack) {
  const char* const name = "dlpack_exchange_api";
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_IsValid(exchange_api, name) ? PyCapsule_GetPointer(exchange_api, name) : nullptr);
  exchange = api && api->major_version == dlpack::kMajorVersion && api->view ? api : nullptr;
  Py_XDECREF(export_tensor);
  export_tensor = Py_NewRef(to_dlpack);
}

int32_t Fields::int32() {
  const int64_t number = integer();
  require(number == static_cast<int32_t>(number), "A number does not fit in 32 bits.");
  return static_cast<int32_t>(number);
}

bool Fields::skip_none() {
  const bool none = object() == Py_None;
  next_ -= !none;
  return none;
}

const Kernels* Fields::kernels() {
  const Kernels* found = find_kernels(text());
  require(found, "This processor cannot run that instruction set.");
  return found;
}

Array Fields::array(const char* name, dlpack::Type type, int axes) {
  PyObject* const given = object();
  if (const auto array = view(given, axes); array && array->type == type) return *array;
  refuse_tensor(name, name_of(type) + " with " + std::to_string(axes) + " axes, the last one dense,", given);
}

Tensor Fields::tensor(const char* name) {
  PyObject* const given = object();
  if (given == Py_None) return {};
  if (const auto array = view(given, 4); array && array->data) {
    const auto with = [&](Dtype dtype) {
      const int64_t *shape = array->shape, *strides = array->strides, size = bits_of(dtype) / 8;
      return Tensor{array->data,      dtype,    shape[0],          shape[1],
                    shape[2],         shape[3], size * strides[0], size * strides[1],
                    size * strides[2]};
    };
    if (array->type == dlpack::kFloat32) return with(Dtype::kFloat32);
    if (array->type == dlpack::kBFloat16) return with(Dtype::kBFloat16);
    if (array->type == dlpack::kFloat16) return with(Dtype::kFloat16);
  }
  refuse_tensor(name, "a plain float32, float16 or bfloat16 tensor with 4 axes, the last one dense,", given);
}

void* Fields::dense(const char* name, dlpack::Type type, std::initializer_list<int64_t> shape) {
  PyObject* const given = object();
  if (given == Py_None) return nullptr;
  const auto array = view(given, static_cast<int>(shape.size()));
  bool fits = array && array->type == type && std::equal(shape.begin(), shape.end(), array->shape);
  int64_t elements = 1;
  for (size_t axis = shape.size(); fits && array->data && axis-- > 0; elements *= array->shape[axis]) {
    fits = array->shape[axis] == 1 || array->strides[axis] == elements;
  }
  if (fits) return array->data;
  std::string sizes;
  for (const int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  refuse_tensor(name, "a dense " + name_of(type) + " [" + sizes + "]", given);
}

Options Fields::options(int64_t query_heads, int key_width) {
  Fields fields(object());
  Options options{};
  options.scale = fields.skip_none() ? static_cast<float>(1 / std::sqrt(key_width)) : fields.real();
  options.window = fields.skip_none() ? 0 : fields.int32();
  options.chunk = fields.skip_none() ? 0 : fields.int32();
  options.softcap = fields.skip_none() ? 0 : fields.real();
  options.sinks = fields.dense<float>("sinks", {query_heads});
  return options;
}

PyObject* bind_cache(Fields arguments) {
  require(export_tensor, "view_tensors_with() must be called first.");
  auto bound = std::make_unique<BoundCache>();
  bound->kernels = arguments.kernels();
  PagedKV& kv = bound->kv;
  kv.keys = read_pool(Fields(arguments.object()), true, bound->key_heads);
  kv.values = read_pool(Fields(arguments.object()), false, bound->value_heads);
  require(bound->key_heads.size() == bound->value_heads.size(), "Both pools must have the same number of KV heads.");
  kv.kv_heads = static_cast<int32_t>(bound->key_heads.size());
  kv.sequences = arguments.int32(), kv.table_width = arguments.int32();
  kv.block_table = arguments.dense<int32_t>("The block table", {kv.sequences, kv.table_width});
  kv.spans = reinterpret_cast<Span*>(arguments.dense<int32_t>("The spans", {kv.sequences, sizeof(Span) / 4}));
  const int64_t slots = kv.keys.exact.batch, heads = kv.kv_heads, width = kv.keys.width;
  kv.balance = arguments.dense<float>("The balance", {slots, heads, width});
  kv.moment = arguments.dense<float>("The moment", {slots, heads, moment_size(kv.keys.width)});
  if (!arguments.skip_none()) {
    Fields frozen(arguments.object());
    kv.frozen = {frozen.dense<float>("The frozen balance", {heads, width}),
                 frozen.dense<float>("The frozen shaping", {heads, width, width})};
  }
  kv.encodes_when_full = arguments.integer() != 0;
  const auto destroy = [](PyObject* capsule) { delete &bound_cache(capsule); };
  Owned capsule = own(PyCapsule_New(bound.get(), kCapsuleName, destroy));
  bound.release();
  return capsule.release();
}

const BoundCache& bound_cache(PyObject* capsule) {
  const void* const bound = PyCapsule_GetPointer(capsule, kCapsuleName);
  if (!bound) throw PythonError{};
  return *static_cast<const BoundCache*>(bound);
}

}  // namespace kvpack
