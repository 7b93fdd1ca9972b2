// The Python binding. Only kvpack/backends/cpu.py calls it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <stdexcept>

#include "operations.h"
#include "parallel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvpack {
namespace {

template <class T, int Dimensions>
using Dense = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Pages = nb::ndarray<uint8_t, nb::ndim<3>, nb::device::cpu>;

// Address, type, shape and strides. Passing a tensor itself costs several microseconds, which a step cannot spare.
using TensorArgument = std::optional<std::tuple<uintptr_t, int, std::array<int64_t, 4>, std::array<int64_t, 4>>>;

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

Format format_of(int code) {
  require(code >= 0 && code <= static_cast<int>(Format::kPack2), "Unknown format code.");
  return static_cast<Format>(code);
}

Tensor tensor_of(const TensorArgument& argument) {
  if (!argument) return {};
  const auto& [address, code, shape, strides] = *argument;
  require(strides[3] == 1, "A tensor's last axis must be dense.");
  const Format type = format_of(code);
  const int64_t bytes = code_bits(type) / 8;
  return {reinterpret_cast<uint8_t*>(address),
          type,
          shape[0],
          shape[1],
          shape[2],
          shape[3],
          strides[0] * bytes,
          strides[1] * bytes,
          strides[2] * bytes};
}

// These two keep their arrays alive. The caller does that for the exact rows.
struct BoundPool {
  int format, width;
  Pages pages;
  Dense<float, 1> scale;
  TensorArgument exact;

  Pool describe(bool keys, size_t kv_heads) const {
    require(width > 0 && width <= kMaxWidth, "A pool's width must be from 16 to 512.");
    const size_t bytes = page_bytes(format_of(format), width, keys);
    require(pages.shape(1) == kv_heads && pages.shape(2) == bytes && (!pages.size() || pages.stride(2) == 1),
            "A pool must be [blocks, kv_heads, page_bytes], with a dense last axis.");
    require(scale.shape(0) == kv_heads, "A pool needs a static scale for each KV head.");
    return {format_of(format), width,           pages.data(), static_cast<int64_t>(pages.shape(0)),
            pages.stride(0),   pages.stride(1), scale.data(), tensor_of(exact)};
  }
};

class BoundCache {
 public:
  BoundCache(const char* isa, const BoundPool& keys, const BoundPool& values, Dense<int32_t, 2> block_table,
             Dense<int32_t, 2> spans, std::optional<Dense<float, 3>> balance, std::optional<Dense<float, 3>> moment)
      : kernels_(find_kernels(isa)),
        keys_(keys),
        values_(values),
        block_table_(block_table),
        spans_(spans),
        balance_(balance),
        moment_(moment) {
    const size_t kv_heads = keys.pages.shape(1);
    require(kernels_, "This processor cannot run that instruction set.");
    require(kv_heads > 0, "A cache needs at least one KV head.");
    require(spans.shape(0) == block_table.shape(0) && spans.shape(1) * sizeof(int32_t) == sizeof(Span),
            "Each row of the block table needs a span of 7 numbers.");
    kv_.keys = keys.describe(true, kv_heads);
    kv_.values = values.describe(false, kv_heads);
    kv_.kv_heads = static_cast<int32_t>(kv_heads);
    kv_.sequences = static_cast<int32_t>(spans.shape(0));
    kv_.table_width = static_cast<int32_t>(block_table.shape(1));
    kv_.block_table = block_table.data();
    kv_.spans = reinterpret_cast<const Span*>(spans.data());
    kv_.balance = statistic(balance, keys.width);
    kv_.moment = statistic(moment, moment_size(keys.width));
  }

  void run(const TensorArgument& q, const TensorArgument& k, const TensorArgument& v, const TensorArgument& out,
           uintptr_t lse, float scale, float softcap, int window, int chunk, uintptr_t sinks, bool ahead,
           int threads) const {
    const Options options{scale, softcap, window, chunk, reinterpret_cast<const float*>(sinks)};
    const Call call{kv_,     tensor_of(q), tensor_of(k), tensor_of(v), tensor_of(out), reinterpret_cast<float*>(lse),
                    options, ahead};
    const nb::gil_scoped_release unlocked;
    kvpack::run(*kernels_, call, threads);
  }

 private:
  float* statistic(const std::optional<Dense<float, 3>>& array, size_t size) const {
    if (!array) return nullptr;
    require(array->shape(0) == size_t(kv_.keys.exact.batch) && array->shape(1) == size_t(kv_.kv_heads) &&
                array->shape(2) == size,
            "The balance and the moment must have a row for each slot and KV head of the exact keys.");
    return array->data();
  }

  const Kernels* kernels_;
  BoundPool keys_, values_;
  Dense<int32_t, 2> block_table_, spans_;
  std::optional<Dense<float, 3>> balance_, moment_;
  PagedKV kv_{};
};

// Each row of `parts` is one task. Its streams are the equal pieces of that row.
uint32_t read_memory(const char* isa, Dense<uint8_t, 2> parts, int streams, int threads) {
  const Kernels* kernels = find_kernels(isa);
  require(kernels && threads > 0, "Reading memory needs a runnable instruction set and a thread.");
  require(streams > 0 && parts.shape(1) % (64 * streams) == 0, "Each stream must be a whole number of 64-byte lines.");
  std::atomic<uint32_t> checksum{0};
  for_each_task(parts.shape(0), threads, 0, [&](size_t i, void*) {
    checksum ^= kernels->read_memory(parts.data() + i * parts.shape(1), parts.shape(1) / streams, streams);
  });
  return checksum;
}

}  // namespace
}  // namespace kvpack

// Without noconvert, a strided array would be copied silently and the kernels' writes lost.
NB_MODULE(_native, module) {
  using namespace kvpack;
  nb::set_leak_warnings(false);  // caches may well be alive at exit
  module.def("read_memory", &read_memory, "isa"_a, "parts"_a.noconvert(), "streams"_a, "threads"_a);
  nb::class_<BoundPool>(module, "Pool")
      .def(nb::init<int, int, Pages, Dense<float, 1>, TensorArgument>(), "format"_a, "width"_a, "pages"_a.noconvert(),
           "scale"_a.noconvert(), "exact"_a.none());
  nb::class_<BoundCache>(module, "Cache")
      .def(nb::init<const char*, const BoundPool&, const BoundPool&, Dense<int32_t, 2>, Dense<int32_t, 2>,
                    std::optional<Dense<float, 3>>, std::optional<Dense<float, 3>>>(),
           "isa"_a, "keys"_a, "values"_a, "block_table"_a.noconvert(), "spans"_a.noconvert(),
           "balance"_a.noconvert().none(), "moment"_a.noconvert().none())
      .def("run", &BoundCache::run, "q"_a.none(), "k"_a.none(), "v"_a.none(), "out"_a.none(), "lse"_a, "scale"_a,
           "softcap"_a, "window"_a, "chunk"_a, "sinks"_a, "ahead"_a, "threads"_a);
}
