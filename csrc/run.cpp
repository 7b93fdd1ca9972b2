// The one place where a call is checked. The kernels trust what passes.
#include <algorithm>
#include <climits>
#include <string>

#include "operations.h"
#include "require.h"

namespace kvpack {
namespace {

constexpr int64_t kMaxPosition = INT_MAX - 2 * kRingTokens;

void check_tensor(const char* name, const Tensor& tensor, const Tensor& like, int64_t heads, int64_t width) {
  if (tensor.batch == like.batch && tensor.heads == heads && tensor.tokens == like.tokens && tensor.width == width) {
    return;
  }
  throw std::invalid_argument(std::string(name) + " must have the shape [" + std::to_string(like.batch) + ", " +
                              std::to_string(heads) + ", " + std::to_string(like.tokens) + ", " +
                              std::to_string(width) + "].");
}

void check_pool(const PagedKV& kv, const Pool& pool, const Tensor& chunk) {
  if (!has_exact_rows(pool)) return;
  require(pool.exact.data, "A pack pool needs exact rows.");
  check_tensor("The exact rows", pool.exact, pool.exact, kv.kv_heads, pool.width);
  const bool narrows = chunk.type == Dtype::kFloat32 && pool.exact.type == Dtype::kFloat16;
  require(!chunk.data || chunk.type == pool.exact.type || narrows,
          "New keys and values must have the dtype of the exact rows.");
}

void check_blocks(const PagedKV& kv, const Pool& pool, int sequence, Range positions) {
  const auto [first, last] = positions;
  if (first >= last) return;
  require_within("A sequence's last page", (last - 1) / kPageTokens, 0, kv.table_width - 1);
  const int32_t* blocks = kv.block_table + int64_t{sequence} * kv.table_width;
  int32_t least = INT_MAX, most = 0;
  for (int page = first / kPageTokens; page <= (last - 1) / kPageTokens; page++) {
    least = std::min(least, blocks[page]), most = std::max(most, blocks[page]);
  }
  require_within("A block table entry", least < 0 ? least : most, 0, pool.blocks - 1);
}

void check_span(const Call& call, const Tensor& chunk, int sequence) {
  const PagedKV& kv = call.kv;
  const Span& span = kv.spans[sequence];
  require_within("A span's offset", span.offset, 0, chunk.batch * chunk.tokens - 1);
  require_within("A span's token count", span.tokens, 1, chunk.tokens - span.offset % chunk.tokens);
  require_within("A span's query row count", span.tokens * chunk.heads, 1, kMaxPosition);
  require_within("A span's length", span.length, call.ahead ? 0 : span.tokens, kMaxPosition - span.tokens);
  require_within("A span's start", span.start, 0, span.length);
  const int end = span.length + span.tokens;
  for (const Pool* pool : {&kv.keys, &kv.values}) {
    if (has_exact_rows(*pool)) {
      const int rows = std::min(kSinkTokens + (call.k.data ? end : span.length), kExactRows);
      require_within("The number of exact rows", pool->exact.tokens, rows, kExactRows);
      require_within("A span's slot", span.slot, 0, pool->exact.batch - 1);
      require_within("A span's sealed length", span.sealed, std::max(0, span.length - kRingTokens), span.length);
    }
    if (has_exact_rows(*pool) && call.k.data && !kv.encodes_when_full) {
      require_within("A span's seal_to", span.seal_to, std::max(span.sealed, end - kRingTokens), end);
      require(span.seal_to == span.sealed || span.seal_to % kPageTokens == 0, "Only whole pages can be sealed.");
    }
    const Range coded{visible_to(call, span, 0).first, coded_before(*pool, span)};
    if (call.out.data) check_blocks(kv, *pool, sequence, coded);
    if (call.k.data) check_blocks(kv, *pool, sequence, to_encode(kv, *pool, span));
  }
  const Range sealing = to_encode(kv, kv.keys, span);
  if (call.k.data && has_running_statistics(kv) && sealing.first < sealing.last) {
    for (int head = 0; head < kv.kv_heads; head++) {
      const bool balanced = balance_of(kv, sequence, head)[0] != 0;
      require(balanced || (span.sealed == 0 && end >= kRingTokens),
              "Sealing needs frozen statistics, a balance that is set, or the first 128 keys.");
    }
  }
}

}  // namespace

void check(const Call& call, int threads) {
  require_within("The thread count", threads, 1, 4096);
  const PagedKV& kv = call.kv;
  const Tensor& chunk = call.q.data ? call.q : call.k;
  require(chunk.data && !call.k.data == !call.v.data, "A call needs queries, or keys and values.");
  require(call.out.data ? call.q.data : call.k.data, "A call needs queries and an output, or keys to store.");
  require(call.ahead || !call.k.data, "New keys must follow the stored tokens.");
  require(call.options.window >= 0 && call.options.chunk >= 0, "A window or chunk must not be negative.");
  require(!has_running_statistics(kv) || kv.balance, "Pack keys need a balance, or frozen statistics.");
  check_pool(kv, kv.keys, call.k);
  check_pool(kv, kv.values, call.v);
  if (call.q.data) {
    require(call.q.heads > 0 && call.q.heads % kv.kv_heads == 0, "Query heads must be a multiple of the KV heads.");
    check_tensor("q", call.q, chunk, call.q.heads, kv.keys.width);
  }
  if (call.k.data) check_tensor("k", call.k, chunk, kv.kv_heads, kv.keys.width);
  if (call.v.data) check_tensor("v", call.v, chunk, kv.kv_heads, kv.values.width);
  if (call.out.data) check_tensor("out", call.out, chunk, call.q.heads, kv.values.width);
  for (int sequence = 0; sequence < kv.sequences; sequence++) {
    if (kv.spans[sequence].tokens) check_span(call, chunk, sequence);
  }
}

void run(const Kernels& kernels, const Call& call, int threads) {
  check(call, threads);
  if (call.out.data) attend(kernels, call, threads);
  if (call.k.data) store(kernels, call, threads);
}

}  // namespace kvpack
