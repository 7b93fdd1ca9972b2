// Writes a chunk in three rounds: statistics, then codes, and last the ring, whose old rows the first two still read.
#include <algorithm>
#include <cstring>
#include <vector>

#include "operations.h"
#include "parallel.h"

namespace kvpack {
namespace {

// Waking the other threads costs more than writing fewer rows than this.
constexpr int kLeastParallelRows = 64;
constexpr int kDecodeSampling = 4;  // DECODE_SAMPLING in kvpack/codecs/statistics.py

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

}  // namespace

void store(const Kernels& kernels, const Call& call, int threads) {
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

}  // namespace kvpack
