// Attention of a few queries to one split of a sequence's pages. The grid is (sequences, KV heads, splits).
//
// Warps share nothing, so there is no shared memory and no barrier. Those of a block take the queries of a KV head four
// at a time, and find each other's pages in the cache. The compiler is given the formats and the queries' type as
// macros.
#include "stages.cuh"

using Keys = Format<KVPACK_KEY_WIDTH, KVPACK_KEY_BITS, KVPACK_KEY_PACK>;
using Values = Format<KVPACK_VALUE_WIDTH, KVPACK_VALUE_BITS, KVPACK_VALUE_PACK>;

constexpr float kLog2E = 1.4426950408889634f;
constexpr int kTrailer = 4;  // floats after each output in the workspace

struct Range {
  int first, last;
};

KVPACK_DEVICE float minus_infinity() { return as_float(0xFF800000); }

KVPACK_DEVICE float load_query(const void* q, i64 index) {
  if constexpr (KVPACK_QUERY_BITS == 32) return static_cast<const float*>(q)[index];
  const u16 bits = static_cast<const u16*>(q)[index];
  return KVPACK_QUERY_BFLOAT ? as_float(u32(bits) << 16) : from_float16(bits);
}

// In bits. The plain formula cancels near zero, where a large cap would magnify its error.
KVPACK_DEVICE float soft_cap(float score, float cap) {
  const float x = score * inverse_fast(cap * kLog2E);
  const float tanh = 1 - 2 * inverse_fast(exp2_fast(x * (2 * kLog2E)) + 1);
  return fabsf(x) < 0.03f ? score * (1 - x * x * (1 / 3.f)) : tanh * cap * kLog2E;
}

KVPACK_DEVICE int lowest_seen(const Arguments& call, int position) {
  return max(position - call.window + 1, position / call.chunk * call.chunk);
}

// This block's positions, by the rule of `paged_range` in kvpack/backends/triton/device/queries.py.
KVPACK_DEVICE Range split_range(const Arguments& call, const Span& span, int first_position) {
  constexpr bool kExactRows = Keys::kPack || Values::kPack;
  const int first = max(max(lowest_seen(call, first_position), span.start), kExactRows ? kSinkTokens : 0);
  const int last = kExactRows ? span.sealed : span.length, least = call.least_share, origin = first / least * least;
  const int share = (max(last - origin - 1, 0) / least / int(gridDim.z) + 1) * least;
  const int begin = origin + int(blockIdx.z) * share;
  return {max(first, begin), begin + min(last - begin, share)};
}

// `query` counts in the order (token, head of the group). Columns past the last one repeat it, and write nothing.
KVPACK_DEVICE void attend(const Arguments& call, const Span& span, int first_position, Range range, int query) {
  const int count = span.tokens * call.group, kv_head = blockIdx.y;
  const int token = min(query, count - 1) / call.group,
            head = kv_head * call.group + min(query, count - 1) % call.group;
  const int position = first_position + token;
  const Range seen = {max(range.first, lowest_seen(call, position)), min(range.last, position + 1)};
  const i64 place = (i64(span.offset + token) * gridDim.y * call.group + head) * gridDim.z + blockIdx.z;
  float* out = query < count ? call.workspace + place * (Values::kWidth + kTrailer) : nullptr;

  float q[Keys::kChannels];
  const i64 at = span.offset / call.row_tokens * call.q_batch_stride + head * call.q_head_stride +
                 (span.offset % call.row_tokens + token) * call.q_token_stride + row() * Keys::kChannels;
  KVPACK_FOR(i, Keys::kChannels) q[i] = load_query(call.q, at + i) * (call.scale * kLog2E);
  const float* balance =
      Keys::kPack ? call.balance + span.slot * call.balance_slot_stride + kv_head * Keys::kWidth : nullptr;
  const KeyStage<Keys> keys(Pages<Keys>(call.keys, kv_head), q, balance);
  ValueStage<Values> values(Pages<Values>(call.values, kv_head));

  // The peak starts finite, so that a query that sees nothing of a page needs no case of its own.
  float peak = -3e38f, total = 0;
  const int* blocks = call.table + blockIdx.x * call.table_stride;
  const int last_page = (range.last - 1) / kPageTokens;
  const bool capped = call.softcap > 0;
  int next_block = blocks[range.first / kPageTokens];
  KVPACK_ROLLED
  for (int page = range.first / kPageTokens; page <= last_page; page++) {
    const int block = next_block, first_token = page * kPageTokens + row() * kTokens;
    next_block = blocks[min(page + 1, last_page)];
    float scores[kTokens], scales[kTokens];
    values.load_scales(block, scales);
    keys.score(block, scores);
    if (capped || first_token < seen.first || first_token + kTokens > seen.last) {
      KVPACK_SELDOM;
      KVPACK_FOR(i, kTokens) {
        if (capped) scores[i] = soft_cap(scores[i], call.softcap);
        // Slots outside the range may hold any bytes.
        if (first_token + i < seen.first || first_token + i >= seen.last) scores[i] = minus_infinity(), scales[i] = 0;
      }
    }

    float top = peak;
    KVPACK_FOR(i, kTokens) top = fmaxf(top, scores[i]);
    top = max_of_rows(top);
    const float decay = exp2_fast(peak - top);
    peak = top, total *= decay;
    KVPACK_FOR(i, kTokens) {
      const float weight = exp2_fast(scores[i] - top);
      total += weight, scales[i] *= weight;
    }
    keys.prefetch(next_block), values.prefetch(next_block);
    values.add(block, scales, decay);
  }

  total = sum_of_rows(total);
  values.write(out, total == 0 ? 0 : inverse_fast(total));
  if (out && row() == 0) out[Values::kWidth] = peak + log2_fast(total);
}

KVPACK_KERNEL(32 * KVPACK_MAX_WARPS, KVPACK_RESIDENT_WARPS / KVPACK_MAX_WARPS) sweep_pages(const Arguments call) {
  const Span span = call.spans[blockIdx.x];
  if (span.tokens == 0) return;
  const int first_position = span.length - (call.after_stored ? 0 : span.tokens);
  const Range range = split_range(call, span, first_position);
  if (range.first >= range.last) return;
  KVPACK_ROLLED
  for (int first = threadIdx.x / 32 * kQueries; first < span.tokens * call.group; first += blockDim.x / 32 * kQueries) {
    attend(call, span, first_position, range, first + column());
  }
}
