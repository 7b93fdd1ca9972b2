// The call shape of kvpack/backends/call.py, as plain structs. Strides are in bytes, and offsets are 64-bit.
#pragma once

#include <cstdint>

namespace kvpack {

constexpr int kPageTokens = 64;
constexpr int kSinkTokens = 4;
constexpr int kRingTokens = 2 * kPageTokens;
constexpr int kExactRows = kSinkTokens + kRingTokens;
constexpr int kMaxWidth = 512;

// In the order of FORMATS in kvpack/backends/cpu.py. The first three are also the types of tensors.
enum class Format : int32_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFp8E4M3,
  kFp8E5M2,
  kInt8,
  kNvfp4,
  kMxBlock16,
  kMxfp4,
  kPack8,
  kPack4,
  kPack3,
  kPack2,
};

// These helpers are compiled into every instruction set's kernels. Internal linkage keeps the linker from picking a
// copy that this processor cannot run.

static constexpr bool is_pack(Format format) { return format >= Format::kPack8; }
static constexpr bool is_fp4(Format format) { return format >= Format::kNvfp4 && format <= Format::kMxfp4; }
static constexpr int fp4_block(Format format) { return format == Format::kMxfp4 ? 32 : 16; }
static constexpr int moment_size(int width) { return width * (width + 16) / 2; }

constexpr int kCodeBits[] = {32, 16, 16, 8, 8, 8, 4, 4, 4, 8, 4, 3, 2};
static constexpr int code_bits(Format format) { return kCodeBits[static_cast<int>(format)]; }

// Every page starts with its codes; the scales follow.
static constexpr int code_bytes(Format format, int width) { return kPageTokens * width * code_bits(format) / 8; }

static constexpr int page_bytes(Format format, int width, bool keys) {
  const int codes = code_bytes(format, width);
  if (is_pack(format)) return codes + 2 * kPageTokens + (keys ? 2 * width : 0);
  if (is_fp4(format)) return codes + kPageTokens * width / fp4_block(format);
  return format == Format::kInt8 ? codes + 4 * kPageTokens : codes;
}

struct Span {
  int32_t slot, start, length, sealed, seal_to, offset, tokens;
};

// [batch, heads, tokens, width], with a dense last axis. Absent if `data` is null.
struct Tensor {
  uint8_t* data;
  Format type;
  int64_t batch, heads, tokens, width;
  int64_t batch_stride, head_stride, token_stride;
};

struct Pool {
  Format format;
  int32_t width;
  uint8_t* pages;
  int64_t blocks, block_stride, head_stride;
  const float* scale;  // [kv_heads]
  Tensor exact;        // [slots, kv_heads, kExactRows, width], for the pack formats
};

struct PagedKV {
  Pool keys, values;
  int32_t kv_heads, sequences, table_width;
  const int32_t* block_table;  // [sequences, table_width]
  const Span* spans;
  float* balance;  // [slots, kv_heads, width], for pack keys
  float* moment;   // [slots, kv_heads, moment_size]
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
  return pool.pages + block * pool.block_stride + head * pool.head_stride;
}

// The tokens before this position have codes in the pool, before and after the call's write.
static inline int coded_before(const Pool& pool, const Span& span) {
  return is_pack(pool.format) ? span.sealed : span.length;
}
static inline int coded_after(const Pool& pool, const Span& span) {
  return is_pack(pool.format) ? span.seal_to : span.length + span.tokens;
}

// The positions [first, last) that a query sees.
struct Range {
  int first, last;
};

static inline Range visible_to(const Call& call, const Span& span, int token) {
  const int position = span.length + token - (call.ahead ? 0 : span.tokens);
  const int window = call.options.window, chunk = call.options.chunk;
  int first = span.start;
  if (window && position + 1 - window > first) first = position + 1 - window;
  if (chunk && position / chunk * chunk > first) first = position / chunk * chunk;
  return {first, call.ahead && !call.k.data ? span.length : position + 1};
}

}  // namespace kvpack
