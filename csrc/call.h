// The call shape of kvpack/backends/call.py, as plain structs. Strides are in bytes, and offsets are 64-bit.
#pragma once

#include <cstdint>

#include "formats.h"

namespace kvpack {

constexpr int kSinkTokens = 4;
constexpr int kRingTokens = 2 * kPageTokens;
constexpr int kExactRows = kSinkTokens + kRingTokens;
constexpr int kMaxWidth = 512;

static constexpr int moment_size(int width) { return width * (width + 16) / 2; }

struct Span {
  int32_t slot, start, length, sealed, seal_to, offset, tokens;
};

// [batch, heads, tokens, width], with a dense last axis. Absent if `data` is null.
struct Tensor {
  uint8_t* data;
  Dtype type;
  int64_t batch, heads, tokens, width;
  int64_t batch_stride, head_stride, token_stride;
};

struct HeadLayout {
  Format format;
  int64_t offset;  // of its page in a block
};

struct Pool {
  Family family;  // of all its heads, whose bits may differ
  int32_t width;
  uint8_t* pages;
  int64_t blocks, block_stride;
  const HeadLayout* heads;  // [kv_heads]
  const float* scale;       // [kv_heads]
  Tensor exact;             // [slots, kv_heads, up to kExactRows, width], if it has exact rows
};

struct FrozenStatistics {
  const float* balance;  // [kv_heads, width]
  const float* shaping;  // [kv_heads, width, width]
};

struct PagedKV {
  Pool keys, values;
  int32_t kv_heads, sequences, table_width;
  const int32_t* block_table;  // [sequences, table_width]
  const Span* spans;
  float* balance;           // [slots, kv_heads, width]
  float* moment;            // [slots, kv_heads, moment_size]. If null, no queries are observed and nothing is shaped.
  FrozenStatistics frozen;  // in place of both, unless null
  bool encodes_when_full;
};

struct Options {
  float scale, softcap;   // a softcap of 0 is none
  int32_t window, chunk;  // 0 is none
  const float* sinks;     // [query heads], or null
};

struct Call {
  PagedKV kv;
  Tensor q, k, v, out;
  float* lse;  // [batch, heads, tokens], or null
  Options options;
  bool ahead;  // the queries follow the stored tokens, instead of being the last of them
};

// Positions [first, last).
struct Range {
  int first, last;
};

static inline bool has_exact_rows(const Pool& pool) { return pool.family == Family::kPack; }
static inline bool has_statistics(const PagedKV& kv) { return kv.keys.family == Family::kPack; }
static inline bool has_running_statistics(const PagedKV& kv) { return has_statistics(kv) && !kv.frozen.balance; }
static inline const Format& format_of(const Pool& pool, int head) { return pool.heads[head].format; }

// Where a head's running statistics are, among those of all slots.
static inline int64_t statistics_index(const PagedKV& kv, int sequence, int head) {
  return int64_t{kv.spans[sequence].slot} * kv.kv_heads + head;
}

static inline const float* balance_of(const PagedKV& kv, int sequence, int head) {
  if (kv.frozen.balance) return kv.frozen.balance + int64_t{head} * kv.keys.width;
  return kv.balance + statistics_index(kv, sequence, head) * kv.keys.width;
}

static inline uint8_t* row_of(const Tensor& tensor, const Span& span, int head, int token) {
  return tensor.data + span.offset / tensor.tokens * tensor.batch_stride + head * tensor.head_stride +
         (span.offset % tensor.tokens + token) * tensor.token_stride;
}

static inline uint8_t* exact_row_of(const Pool& pool, const Span& span, int head, int position) {
  const int row = position < kSinkTokens ? position : kSinkTokens + position % kRingTokens;
  const Tensor& exact = pool.exact;
  return exact.data + span.slot * exact.batch_stride + head * exact.head_stride + row * exact.token_stride;
}

static inline uint8_t* page_of(const PagedKV& kv, const Pool& pool, int sequence, int head, int page) {
  const int64_t block = kv.block_table[int64_t{sequence} * kv.table_width + page];
  return pool.pages + block * pool.block_stride + pool.heads[head].offset;
}

// Attention reads the tokens before this position from their codes.
static inline int coded_before(const Pool& pool, const Span& span) {
  return has_exact_rows(pool) ? span.sealed : span.length;
}

// The positions that a write encodes. The range is empty if `last` is not above `first`.
static inline Range to_encode(const PagedKV& kv, const Pool& pool, const Span& span) {
  const int end = span.length + span.tokens, open_page = span.length - span.length % kPageTokens;
  if (!has_exact_rows(pool)) return {span.length, end};
  if (!kv.encodes_when_full) return {span.sealed, span.seal_to};
  return {span.sealed > open_page ? span.sealed : open_page, end - end % kPageTokens};
}

// The positions that a query sees.
static inline Range visible_to(const Call& call, const Span& span, int token) {
  const int position = span.length + token - (call.ahead ? 0 : span.tokens);
  const int window = call.options.window, chunk = call.options.chunk;
  int first = span.start;
  if (window && position + 1 - window > first) first = position + 1 - window;
  if (chunk && position / chunk * chunk > first) first = position / chunk * chunk;
  return {first, call.ahead && !call.k.data ? span.length : position + 1};
}

}  // namespace kvpack
