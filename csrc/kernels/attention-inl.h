// Attention of a tile of query rows over a run of pages, with a running softmax between the two stages.
#pragma once

#include "isa.h"
#include "kernels/rotation-inl.h"
#include "kernels/stages-inl.h"

namespace kvpack::KVPACK_ISA {

// Bytes as weights are twice as fast as 16 bits, and their errors average out over many tokens. They do not where one
// token holds much of the attention. A page is read finely if a token has over 2^-5 of the weight seen before it.
constexpr float kHeavyShareBits = 5;
// How far, in bits, scores may exceed `top` before the sums are rescaled.
constexpr float kHeadroomBits = 8;
constexpr float kLowestScore = -3e38f;

inline void begin_query(const Call& call, const Tile& tile, int row, bool reads_codes, Query& query) {
  const PagedKV& kv = call.kv;
  const Span& span = kv.spans[tile.sequence];
  const int group = int(call.q.heads / kv.kv_heads), width = kv.keys.width;
  query.top = query.alarm = kLowestScore, query.total = Floats{};
  query.visible = visible_to(call, span, row / group);
  for (int c = 0; c < kv.values.width; c += kLanes)
    store(query.sum + c, Floats{}), store(query.rotated_sum + c, Floats{});
  load_row(call.q.type, row_of(call.q, span, tile.head * group + row % group, row / group), width, query.plain);
  for (int c = 0; c < width; c++) query.plain[c] *= call.options.scale * kLog2E;
  if (!reads_codes || !is_integer(kv.keys.format)) return;

  alignas(64) float rotated[kMaxWidth];
  const float* numbers = query.plain;
  if (is_pack(kv.keys.format)) {
    const float* balance = kv.balance + (int64_t{span.slot} * kv.kv_heads + tile.head) * width;
    for (int c = 0; c < width; c += kLanes)
      store(rotated + c, load<Floats>(query.plain + c) * load<Floats>(balance + c));
    rotate(rotated, width);
    numbers = rotated;
  }
  Uints peak = {};
  for (int c = 0; c < width; c += kLanes) peak = max_magnitude(peak, load<Floats>(numbers + c));
  round_weights<Weights::kWords>(numbers, width, step_for<Weights::kWords>(peak), query.fine);
  if (const int bits = code_bits(kv.keys.format); bits < 8 && is_pack(kv.keys.format)) {
    const Floats step = step_for_query_bytes(numbers, width, (1 << bits) - 1, peak);
    round_weights<Weights::kSignedBytes>(numbers, width, step, query.coarse);
  }
  if (!is_fp4(kv.keys.format)) return;
  const Floats inverse = inverse_of(splat(query.fine.step));
  for (int block = fp4_block(kv.keys.format), c = 0; c < width; c += block) {
    query.block_offsets[c / block] =
        kE2M1Zero *
        round_weights<Weights::kWords>(numbers + c, block, [&](int) { return inverse; }, query.fine.slots + c);
  }
}

// Caps and masks a page's scores, and returns the largest of each lane.
KVPACK_INLINE Floats finish_scores(Query& query, int base, float softcap) {
  const Range visible{query.visible.first - base, query.visible.last - base};
  if (softcap != 0 || visible.first > 0 || visible.last < kPageTokens) {
    for (int i = 0; i < kPageVectors; i++) {
      Floats scores = load<Floats>(query.scores + i * kLanes);
      if (softcap != 0) scores = softcap * tanh(scores * (1 / softcap));
      store(query.scores + i * kLanes, lanes_within(i, visible) ? scores : splat(-kInfinity));
    }
  }
  Floats even = load<Floats>(query.scores), odd = load<Floats>(query.scores + kLanes);
  KVPACK_UNROLL
  for (int i = 2; i < kPageVectors; i += 2) {
    even = max(even, load<Floats>(query.scores + i * kLanes));
    odd = max(odd, load<Floats>(query.scores + (i + 1) * kLanes));
  }
  return max(even, odd);
}

// Brings `top` and `alarm` up to date for a page with this largest score, and tells whether the page is heavy.
inline bool raise_top(Query& query, float peak, int value_width) {
  const float total_bits = Ints(sum_lanes(query.total))[0] * 0x1p-23f - 127;  // log2, to within 0.09
  const float heavy_above = query.top + total_bits - kHeavyShareBits;
  if (peak > query.top) {
    const Floats decay = exp2(splat(query.top - peak));
    for (int c = 0; c < value_width; c += kLanes) {
      store(query.sum + c, load<Floats>(query.sum + c) * decay);
      store(query.rotated_sum + c, load<Floats>(query.rotated_sum + c) * decay);
    }
    query.total *= decay, query.top = peak;
  }
  query.alarm = min(heavy_above, query.top + kHeadroomBits);
  return peak > heavy_above;
}

// Turns the scores into weights.
template <bool kPrecise>
KVPACK_INLINE void weigh(Query& query) {
  const float top = query.top;
  Floats total = query.total;
  KVPACK_UNROLL
  for (int i = 0; i < kPageVectors; i++) {
    const Floats weights = exp2<kPrecise>(load<Floats>(query.scores + i * kLanes) - top);
    store(query.scores + i * kLanes, weights);
    total += weights;
  }
  query.total = total;
}

// Finishes the scores of a block of rows, and tells whether the page is heavy for any of them.
KVPACK_INLINE bool review_scores(const Call& call, int base, Query* queries, int rows) {
  Floats peaks[kBlockRows], excess = {};
  for (int r = 0; r < rows; r++) {
    peaks[r] = finish_scores(queries[r], base, call.options.softcap * kLog2E);
    excess = max(peaks[r] - queries[r].alarm, excess);
  }
  bool heavy = false;
  if (max_lanes(excess)[0] > 0) {
    for (int r = 0; r < rows; r++) heavy |= raise_top(queries[r], max_lanes(peaks[r])[0], call.kv.values.width);
  }
  return heavy;
}

inline void attend_page(const Call& call, const Side& keys, const Side& values, int page, int next, Query* queries,
                        int rows) {
  const int base = page * kPageTokens;
  const Range range{max(queries[0].visible.first - base, 0), min(queries[rows - 1].visible.last - base, kPageTokens)};
  if (range.first >= range.last) return;

  bool fine = queries[0].top == kLowestScore;  // the first page is always heavy
  for (bool again = true; again;) {
    keys.read(page, next, range, fine, queries, rows);
    const bool heavy = review_scores(call, base, queries, rows);
    again = heavy && !fine && keys.has_coarse_form(page);
    fine |= heavy;
  }
  const bool precise = fine || !values.has_coarse_form(page);
  for (int r = 0; r < rows; r++) precise ? weigh<true>(queries[r]) : weigh<false>(queries[r]);
  values.read(page, next, range, fine, queries, rows);
}

inline void attend(const Call& call, const Tile& tile, int first_page, int last_page, float* partial, void* scratch) {
  const PagedKV& kv = call.kv;
  const auto has_codes = [&](const Pool& pool) {
    return first_page * kPageTokens < coded_before(pool, kv.spans[tile.sequence]);
  };
  const Side keys(call, true, tile.sequence, tile.head), values(call, false, tile.sequence, tile.head);
  Query* const queries = static_cast<Query*>(scratch);
  for (int r = 0; r < tile.rows; r++) begin_query(call, tile, tile.first_row + r, has_codes(kv.keys), queries[r]);

  for (int page = first_page; page < last_page; page++) {
    for (int r = 0; r < tile.rows; r += kBlockRows) {
      attend_page(call, keys, values, page, min(page + 1, last_page - 1), queries + r, min(kBlockRows, tile.rows - r));
    }
  }

  const int width = kv.values.width;
  for (Query* query = queries; query < queries + tile.rows; query++, partial += partial_floats(width)) {
    if (is_pack(kv.values.format) && has_codes(kv.values)) unrotate(query->rotated_sum, width);
    for (int c = 0; c < width; c += kLanes)
      store(partial + c, load<Floats>(query->sum + c) + load<Floats>(query->rotated_sum + c));
    partial[width] = query->top, partial[width + 1] = sum_lanes(query->total)[0];
  }
}

inline void finish(const Call& call, const Tile& tile, const float* partials, int count) {
  const Span& span = call.kv.spans[tile.sequence];
  const int group = int(call.q.heads / call.kv.kv_heads), width = call.kv.values.width;
  for (int r = 0; r < tile.rows; r++) {
    const int head = tile.head * group + (tile.first_row + r) % group, token = (tile.first_row + r) / group;
    const auto part = [&](int i) { return partials + (i * tile.rows + r) * partial_floats(width); };
    const float sink = call.options.sinks ? call.options.sinks[head] * kLog2E : -kInfinity;
    float top = sink;
    for (int i = 0; i < count; i++) top = max(top, part(i)[width]);

    alignas(64) float out[kMaxWidth];
    float total = exp2(splat(sink - top))[0];
    for (int c = 0; c < width; c += kLanes) store(out + c, Floats{});
    for (int i = 0; i < count; i++) {
      const Floats share = exp2(splat(part(i)[width] - top));
      total += share[0] * part(i)[width + 1];
      for (int c = 0; c < width; c += kLanes)
        store(out + c, fma(load<Floats>(part(i) + c), share, load<Floats>(out + c)));
    }
    const float inverse = total == 0 ? 0 : 1 / total;
    for (int c = 0; c < width; c += kLanes) store(out + c, load<Floats>(out + c) * inverse);
    store_row(call.out.type, out, width, 1, row_of(call.out, span, head, token));
    if (call.lse) {
      const int64_t batch = span.offset / call.q.tokens, first = span.offset % call.q.tokens;
      call.lse[(batch * call.q.heads + head) * call.q.tokens + first + token] = (top + __builtin_log2f(total)) / kLog2E;
    }
  }
}

}  // namespace kvpack::KVPACK_ISA
