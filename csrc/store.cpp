// Writes a chunk in three rounds: statistics, then codes, and last the ring, whose old rows the first two still read.
#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "operations.h"
#include "parallel.h"

namespace kvpack {
namespace {

// Waking the other threads costs more than writing fewer rows than this.
constexpr int kLeastParallelRows = 64;
constexpr int kDecodeSampling = 4;  // DECODE_SAMPLING in kvpack/codecs/statistics.py
// The peaks of the rows that suit float16, as in kvpack/backends/page_io.py.
constexpr float kSmallestPeak = 0x1p-14f, kLargestKey = 256, kLargestValue = 65504;

struct Head {
  int sequence, head;
  bool observes, seals;  // with running statistics
  size_t shaping;        // where its matrix lies, if it seals
};

struct Page {
  const Head* head;
  bool keys;
  int page;
};

void fill_ring(const Pool& pool, const Tensor& chunk, const Span& span, int head) {
  if (!has_exact_rows(pool)) return;
  const auto copy = [&](int first, int last) {
    for (int position = first; position < last; position++) {
      std::memcpy(exact_row_of(pool, span, head, position), row_of(chunk, span, head, position - span.length),
                  pool.width * bits_of(chunk.type) / 8);
    }
  };
  const int end = span.length + span.tokens;
  copy(span.length, std::min(end, kSinkTokens));
  copy(std::max(span.length, end - kRingTokens), end);
}

bool narrows(const Pool& pool, const Tensor& chunk) { return has_exact_rows(pool) && chunk.type != pool.exact.type; }

// Replaces a float32 chunk by its float16 rounding, which lies in the memory returned.
std::unique_ptr<uint8_t[]> narrow(const Kernels& kernels, const PagedKV& kv, Tensor& chunk, float largest,
                                  int threads) {
  const Tensor wide = chunk;
  chunk.type = Dtype::kFloat16, chunk.token_stride = 2 * chunk.width;
  chunk.head_stride = chunk.tokens * chunk.token_stride, chunk.batch_stride = chunk.heads * chunk.head_stride;
  std::unique_ptr<uint8_t[]> memory(chunk.data = new uint8_t[chunk.batch * chunk.batch_stride]);
  std::atomic<bool> suits{true};
  const bool few = chunk.batch * chunk.heads * chunk.tokens < kLeastParallelRows;
  for_each_task(size_t(kv.sequences) * kv.kv_heads, few ? 1 : threads, 0, [&](size_t i, void*) {
    const Span& span = kv.spans[i / kv.kv_heads];
    const int head = static_cast<int>(i % kv.kv_heads), width = static_cast<int>(chunk.width);
    for (int token = 0; token < span.tokens; token++) {
      const auto* const row = reinterpret_cast<const float*>(row_of(wide, span, head, token));
      const float peak = kernels.narrow(row, width, row_of(chunk, span, head, token));
      if (peak > largest || (peak > 0 && peak < kSmallestPeak)) suits = false;
    }
  });
  if (!suits) throw std::overflow_error("A new key or value does not suit exact rows of float16.");
  return memory;
}

void write(const Kernels& kernels, const Call& call, int threads) {
  const PagedKV& kv = call.kv;
  const bool running = has_running_statistics(kv);
  const size_t matrix_floats = kv.keys.width * kv.keys.width;
  std::vector<Head> heads;
  size_t shaping_floats = 0;
  int64_t new_rows = 0, encoded_rows = 0;
  bool learns = false;
  for (int sequence = 0; sequence < kv.sequences; sequence++) {
    const Span& span = kv.spans[sequence];
    const bool sampled = span.tokens > 1 || span.length < kRingTokens || span.length % kDecodeSampling == 0;
    const Range sealing = to_encode(kv, kv.keys, span);
    const bool observes = running && kv.moment && call.q.data && sampled;
    const bool seals = running && sealing.first < sealing.last;
    for (int head = 0; span.tokens && head < kv.kv_heads; head++) {
      heads.push_back({sequence, head, observes, seals, shaping_floats});
      if (seals) shaping_floats += matrix_floats;
      new_rows += span.tokens;
      learns |= observes || seals;
    }
  }
  std::vector<Page> pages;
  for (const bool keys : {true, false}) {
    const Pool& pool = keys ? kv.keys : kv.values;
    for (const Head& head : heads) {
      const auto [first, last] = to_encode(kv, pool, kv.spans[head.sequence]);
      for (int page = first / kPageTokens; first < last && page * kPageTokens < last; page++) {
        pages.push_back({&head, keys, page});
      }
      encoded_rows += std::max(last - first, 0);
    }
  }
  const std::unique_ptr<float[]> shaping(new float[shaping_floats]);
  const auto threads_for = [&](int64_t rows) { return rows < kLeastParallelRows ? 1 : threads; };

  for_each_task(learns ? heads.size() : 0, threads, kernels.scratch_bytes, [&](size_t i, void* scratch) {
    const Head& head = heads[i];
    if (head.observes) kernels.observe(call, head.sequence, head.head, scratch);
    if (head.seals) kernels.prepare_seal(call, head.sequence, head.head, &shaping[head.shaping], scratch);
  });
  for_each_task(pages.size(), threads_for(encoded_rows), kernels.scratch_bytes, [&](size_t i, void* scratch) {
    const auto& [head, keys, page] = pages[i];
    const float* matrix = nullptr;
    if (keys && head->seals) matrix = &shaping[head->shaping];
    if (keys && kv.frozen.shaping) matrix = kv.frozen.shaping + head->head * matrix_floats;
    kernels.encode(call, keys, head->sequence, head->head, page, matrix && matrix[0] > 0 ? matrix : nullptr, scratch);
  });
  for_each_task(heads.size(), threads_for(new_rows), 0, [&](size_t i, void*) {
    fill_ring(kv.keys, call.k, kv.spans[heads[i].sequence], heads[i].head);
    fill_ring(kv.values, call.v, kv.spans[heads[i].sequence], heads[i].head);
  });
}

}  // namespace

// The whole chunk is rounded, so that a page's bytes do not depend on whether its tokens waited in the ring.
void store(const Kernels& kernels, const Call& call, int threads) {
  const bool keys = narrows(call.kv.keys, call.k), values = narrows(call.kv.values, call.v);
  if (!keys && !values) return write(kernels, call, threads);
  Call rounded = call;
  const auto key_memory = keys ? narrow(kernels, call.kv, rounded.k, kLargestKey, threads) : nullptr;
  const auto value_memory = values ? narrow(kernels, call.kv, rounded.v, kLargestValue, threads) : nullptr;
  write(kernels, rounded, threads);
}

}  // namespace kvpack
