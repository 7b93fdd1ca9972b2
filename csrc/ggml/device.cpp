// A ggml device that holds llama.cpp's KV cache and nothing else.
//
// It calls itself a GPU, so llama.cpp allocates each layer's cache in its buffers, and it declines every operation but
// those on a packed cache, so the weights stay with the CPU backend. Its buffers are host memory, and it offers them as
// the CPU backend's too. The scheduler then copies nothing, and shows it every operation of a graph.
#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "ggml-backend-impl.h"
#include "ggml/cache.h"
#include "parallel.h"

namespace kvpack::ggml {
namespace {

constexpr char kName[] = "KVPACK";

const Kernels* kernels;
std::atomic<int> restoring_threads{1};
ggml_backend_reg registry;
ggml_backend_device device;
ggml_backend_buffer_type buffer_type;

struct Buffer {
  LazyMemory memory;
  Cache cache;
};

struct Backend {
  ggml_backend_t cpu;
  int threads;
};

Buffer& contents(ggml_backend_buffer_t buffer) { return *static_cast<Buffer*>(buffer->context); }
uint8_t* bytes_of(const ggml_tensor* tensor) { return static_cast<uint8_t*>(tensor->data); }

// Null for a tensor in another's buffer, or in none yet.
Cache* cache_of(const ggml_tensor* tensor) {
  const ggml_backend_buffer_t buffer = root_of(tensor)->buffer;
  return buffer && buffer->buft == &buffer_type && buffer->context ? &contents(buffer).cache : nullptr;
}

void get_tensor(ggml_backend_buffer_t, const ggml_tensor* tensor, void* data, size_t offset, size_t size) {
  if (!cache_of(tensor)->get(tensor, data, offset, size)) std::memcpy(data, bytes_of(tensor) + offset, size);
}

// A refusal is an exception, which llama.cpp reports as a failure to load the file.
void set_tensor(ggml_backend_buffer_t, ggml_tensor* tensor, const void* data, size_t offset, size_t size) {
  if (!cache_of(tensor)->set(tensor, data, offset, size, restoring_threads))
    std::memcpy(bytes_of(tensor) + offset, data, size);
}

// From memory, llama.cpp restores in a destructor. Refused cells stay empty, and the pass that reads them fails.
void set_tensors(ggml_backend_buffer_t buffer, ggml_tensor* const* tensors, const void* const* data,
                 const size_t* offsets, const size_t* sizes, size_t count) {
  try {
    for (size_t i = 0; i < count; i++) set_tensor(buffer, tensors[i], data[i], offsets[i], sizes[i]);
  } catch (const std::exception& error) {
    say("%s", error.what());
    for (size_t i = 0; i < count; i++) cache_of(tensors[i])->erase(tensors[i], offsets[i], sizes[i]);
  }
}

// For states that llama.cpp keeps on the device. It would otherwise copy the untouched memory of packed tensors.
bool copy_tensors(ggml_backend_buffer_t buffer, const ggml_tensor* const* from, ggml_tensor* const* to, size_t count) {
  if (!std::all_of(from, from + count, cache_of)) return false;
  for (size_t i = 0; i < count; i++) {
    Bytes bytes(ggml_nbytes(from[i]));
    get_tensor(buffer, from[i], bytes.data(), 0, bytes.size());
    set_tensor(buffer, to[i], bytes.data(), 0, bytes.size());
  }
  return true;
}

ggml_backend_buffer_t allocate_buffer(ggml_backend_buffer_type_t, size_t size) try {
  ggml_backend_buffer_i calls{};
  calls.free_buffer = [](ggml_backend_buffer_t buffer) { delete &contents(buffer); };
  calls.get_base = [](ggml_backend_buffer_t buffer) -> void* { return contents(buffer).memory.data(); };
  calls.init_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
    return contents(buffer).cache.notice(tensor, *kernels), GGML_STATUS_SUCCESS;
  };
  calls.get_tensor = get_tensor, calls.set_tensor = set_tensor;
  calls.set_tensor_n = set_tensors, calls.cpy_tensor_n = copy_tensors;
  calls.memset_tensor = [](ggml_backend_buffer_t, ggml_tensor* tensor, uint8_t value, size_t offset, size_t size) {
    if (!cache_of(tensor)->erase(tensor, offset, size)) std::memset(bytes_of(tensor) + offset, value, size);
  };
  calls.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
    auto& [memory, cache] = contents(buffer);
    cache.clear(), memory.clear();
    if (value) std::memset(memory.data(), value, memory.size());
  };
  return ggml_backend_buffer_init(&buffer_type, calls, new Buffer{LazyMemory(size), {}}, size);
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool is_view(const ggml_tensor* op) {
  return op->op == GGML_OP_NONE || op->op == GGML_OP_VIEW || op->op == GGML_OP_RESHAPE || op->op == GGML_OP_PERMUTE ||
         op->op == GGML_OP_TRANSPOSE;
}

CachedLayer* layer_of(const ggml_tensor* tensor) {
  return tensor && cache_of(tensor) ? Cache::layer_of(tensor) : nullptr;
}

bool supports_op(ggml_backend_dev_t, const ggml_tensor* op) {
  if (is_view(op)) return layer_of(op);
  bool taken = false, declined = false;
  for (const ggml_tensor* source : op->src) {
    if (!layer_of(source)) continue;
    (layer_of(source)->takes(op) ? taken : declined) = true;
    cache_of(source)->report();
  }
  return taken && !declined;
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) try {
  const Backend& own = *static_cast<Backend*>(backend->context);
  for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
    ggml_tensor* const op = ggml_graph_node(graph, i);
    if (is_view(op) || ggml_is_empty(op) || !(op->flags & GGML_TENSOR_FLAG_COMPUTE)) continue;
    const ggml_tensor* const cached = *std::find_if(op->src, op->src + GGML_MAX_SRC, layer_of);
    layer_of(cached)->run(op, own.threads, own.cpu);
    cache_of(cached)->report();
  }
  return GGML_STATUS_SUCCESS;
} catch (const std::exception& error) {
  say("%s", error.what());
  return GGML_STATUS_FAILED;
}

void set_threads(ggml_backend_t backend, int count) {
  Backend& own = *static_cast<Backend*>(backend->context);
  if (std::exchange(own.threads, restoring_threads = count) == count) return;
  void* const set = ggml_backend_reg_get_proc_address(own.cpu->device->reg, "ggml_backend_set_n_threads");
  reinterpret_cast<ggml_backend_set_n_threads_t>(set)(own.cpu, count);
}

ggml_backend_t start_backend(ggml_backend_dev_t, const char*) {
  static ggml_guid guid = {'k', 'v', 'p', 'a', 'c', 'k'};
  ggml_backend_i calls{};
  calls.get_name = [](ggml_backend_t) { return kName; };
  calls.graph_compute = compute;
  calls.free = [](ggml_backend_t backend) {
    const std::unique_ptr<Backend> own(static_cast<Backend*>(backend->context));
    ggml_backend_free(own->cpu);
    delete backend;
  };
  return new ggml_backend{&guid, calls, &device,
                          new Backend{ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr), 0}};
}

void describe_device() {
  buffer_type.device = &device;
  buffer_type.iface.get_name = [](ggml_backend_buffer_type_t) { return kName; };
  buffer_type.iface.alloc_buffer = allocate_buffer;
  buffer_type.iface.get_alignment = [](ggml_backend_buffer_type_t) { return size_t{64}; };
  buffer_type.iface.is_host = [](ggml_backend_buffer_type_t) { return true; };

  device.reg = &registry;
  device.iface.get_name = [](ggml_backend_dev_t) { return kName; };
  device.iface.get_description = [](ggml_backend_dev_t) { return "kvpack's KV cache, on the CPU"; };
  device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
  device.iface.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; };  // the host's
  device.iface.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props* props) {
    *props = {};
    props->name = kName, props->description = ggml_backend_dev_description(self),
    props->type = ggml_backend_dev_type(self);
    props->caps.mmap_support = true;
  };
  device.iface.init_backend = start_backend;
  device.iface.get_buffer_type = device.iface.get_host_buffer_type = [](ggml_backend_dev_t) { return &buffer_type; };
  device.iface.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type);
  };
  device.iface.supports_op = supports_op;

  registry.api_version = GGML_BACKEND_API_VERSION;
  registry.iface.get_name = [](ggml_backend_reg_t) { return kName; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
  registry.iface.get_device = [](ggml_backend_reg_t, size_t) { return &device; };
  registry.iface.get_proc_address = [](ggml_backend_reg_t, const char* name) -> void* {
    if (!std::strcmp(name, "kvpack_announces_packing")) return &announces_packing;
    return std::strcmp(name, "ggml_backend_set_n_threads") ? nullptr : reinterpret_cast<void*>(set_threads);
  };
}

// ggml's interface for backends is private, and its operations are renumbered without a new version.
void check_ggml() {
  const std::string built = KVPACK_GGML_VERSION " (" KVPACK_GGML_COMMIT ")", commit = ggml_commit();
  const std::string running = ggml_version() + (" (" + commit.substr(0, commit.find('-')) + ")");
  const auto is_named = [](ggml_op op, const char* name) { return !std::strcmp(ggml_op_name(op), name); };
  if (running == built && is_named(GGML_OP_SET_ROWS, "SET_ROWS") && is_named(GGML_OP_FLASH_ATTN_EXT, "FLASH_ATTN_EXT"))
    return;
  throw std::invalid_argument("This backend was built for ggml " + built + ", but this program has " +
                              (running == built ? "another of that name" : "ggml " + running) +
                              ". Build it for this one: kvpack install llama.cpp --source DIR");
}

// The best that this processor runs, or that KVPACK_CPU_ISA allows.
const Kernels* choose_kernels() {
  const char* const cap = std::getenv("KVPACK_CPU_ISA");
  bool allowed = !cap || !*cap;
  for (const char* isa : {"avx512", "avx2", "neon", "portable"}) {
    allowed = allowed || !std::strcmp(cap, isa);
    if (allowed && find_kernels(isa)) return find_kernels(isa);
  }
  throw std::invalid_argument("KVPACK_CPU_ISA is '" + std::string(cap) +
                              "', but must be portable, avx2, avx512 or neon.");
}

}  // namespace
}  // namespace kvpack::ggml

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() try {
  using namespace kvpack::ggml;
  check_ggml();
  Spec::from_environment();
  kernels = choose_kernels();
  // ggml's CPU backend runs on OpenMP too, so both use one pool of threads.
  kvpack::run_team = [](void (*work)(void*), void* data, unsigned threads, unsigned) {
#pragma omp parallel num_threads(threads)
    work(data);
  };
  describe_device();
  return &registry;
} catch (const std::exception& error) {
  kvpack::ggml::say("%s", error.what());
  return nullptr;
}
