// Attention of a tile of query rows over a run of pages, with a running softmax between the two stages.
#pragma once

#include "isa.h"
#include "kernels/rotation-inl.h"
#include "kernels/stages-inl.h"

namespace kvpack::KVPACK_ISA {

// The errors that a query in bytes leaves in the scores average out over many tokens, but not where one token holds
// much of the attention. A page is heavy, and gets the low digit too, if a token has over 2^-5 of the weight seen
// before it.
constexpr float kHeavyShareBits = 5;
// How far, in bits, scores may exceed `top` before the sums are rescaled.
constexpr float kHeadroomBits = 8;
constexpr float kLowestScore = -3e38f;

// Turns the query into weights for keys that are integers.
inline void round_query(const PagedKV& kv, const Tile& tile, Query& query) {
  const Format& format = format_of(kv.keys, tile.head);
  const int width = kv.keys.width;
  alignas(64) float rotated[kMaxWidth];
  float* const numbers = format.family == Family::kPack ? rotated : query.plain;
  if (format.family == Family::kPack) {
    const float* balance = balance_of(kv, tile.sequence, tile.head);
    for (int c = 0; c < width; c += kLanes)
      store(rotated + c, load<Floats>(query.plain + c) * load<Floats>(balance + c));
    rotate(rotated, width);
  }
  if (has_query_digits(format)) {
    for (const Digit digit : {kHigh, kLow}) round_query_to_bytes(rotated, width, format.bits, query.rounded[digit]);
    return;
  }
  Rounded<kMaxWidth>& words = query.rounded[kHigh];
  const Floats step = step_for_query<Weights::kWords>(numbers, width), inverse = inverse_of(step);
  words.step = step[0];
  if (format.family != Family::kFp4) {
    words.sum = round_query_to_words(numbers, width, inverse, words.slots);
    return;
  }
  for (int c = 0, index = 0; c < width; c += format.scale_block, index++) {
    query.block_offsets[index] =
        kE2M1Zero * round_query_to_words(numbers + c, format.scale_block, inverse, words.slots + c);
  }
}

inline void begin_query(const Call& call, const Tile& tile, int row, Query& query) {
  const PagedKV& kv = call.kv;
  const Span& span = kv.spans[tile.sequence];
  const int group = int(call.q.heads / kv.kv_heads), width = kv.keys.width;
  query.top = query.alarm = kLowestScore, query.total = Floats{};
  query.signal = splat(kLeastSignal), query.known_signal = query.noise = 0;
  query.visible = visible_to(call, span, row / group);
  for (int c = 0; c < kv.values.width; c += kLanes)
    store(query.sum + c, Floats{}), store(query.rotated_sum + c, Floats{});
  load_row(call.q.type, row_of(call.q, span, tile.head * group + row % group, row / group), width, query.plain);
  const Floats scale = splat(call.options.scale * kLog2E);
  for (int c = 0; c < width; c += kLanes) store(query.plain + c, load<Floats>(query.plain + c) * scale);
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

// The score of a token that would make the present page heavy.
KVPACK_INLINE float heavy_score(const Query& query) {
  const float total_bits = Ints(sum_lanes(query.total))[0] * 0x1p-23f - 127;  // log2, to within 0.09
  return query.top + total_bits - kHeavyShareBits;
}

inline void raise_top(Query& query, float top, int value_width) {
  const Floats decay = exp2(splat(query.top - top));
  for (int c = 0; c < value_width; c += kLanes) {
    store(query.sum + c, load<Floats>(query.sum + c) * decay);
    store(query.rotated_sum + c, load<Floats>(query.rotated_sum + c) * decay);
  }
  const Floats squared = decay * decay;
  query.signal = fma(query.signal, squared, splat(kLeastSignal)), query.noise *= squared[0], query.known_signal = 0;
  query.total *= decay, query.top = top;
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

// For a page that raised an alarm: refines its scores where it is heavy, and brings `top` and `alarm` up to date.
KVPACK_STAGE inline void review_page(const Call& call, const Side& keys, int page, Range range,
                                     const Floats* lane_peaks, Query* queries, int rows) {
  float peaks[kBlockRows], limits[kBlockRows];
  Range heavy{rows, 0};
  for (int r = 0; r < rows; r++) {
    peaks[r] = max_lanes(lane_peaks[r])[0], limits[r] = heavy_score(queries[r]);
    if (peaks[r] > limits[r]) heavy = {min(heavy.first, r), r + 1};
  }
  if (heavy.first < heavy.last && has_query_digits(keys.format()) && keys.has_codes(page)) {
    const float softcap = call.options.softcap * kLog2E;
    // Capped scores cannot be corrected, so they are made again.
    if (softcap != 0) keys.read(page, page, range, queries + heavy.first, heavy.last - heavy.first);
    keys.add_low_digit(page, range, queries + heavy.first, heavy.last - heavy.first);
    for (int r = heavy.first; r < heavy.last; r++) {
      peaks[r] = max_lanes(finish_scores(queries[r], page * kPageTokens, softcap))[0];
    }
  }
  for (int r = 0; r < rows; r++) {
    if (peaks[r] > queries[r].top) raise_top(queries[r], peaks[r], call.kv.values.width);
    queries[r].alarm = min(limits[r], queries[r].top + kHeadroomBits);
  }
}

KVPACK_INLINE void attend_page(const Call& call, const Side& keys, const Side& values, int page, int next,
                               Query* queries, int rows) {
  const int base = page * kPageTokens;
  const Range range{max(queries[0].visible.first - base, 0), min(queries[rows - 1].visible.last - base, kPageTokens)};
  if (range.first >= range.last) return;

  keys.read(page, next, range, queries, rows);
  Floats peaks[kBlockRows], excess = {};
  for (int r = 0; r < rows; r++) {
    peaks[r] = finish_scores(queries[r], base, call.options.softcap * kLog2E);
    excess = max(peaks[r] - queries[r].alarm, excess);
  }
  if (max_lanes(excess)[0] > 0) review_page(call, keys, page, range, peaks, queries, rows);
  const bool precise = values.format().bits >= 8 || !values.has_codes(page);
  for (int r = 0; r < rows; r++) precise ? weigh<true>(queries[r]) : weigh<false>(queries[r]);
  values.read(page, next, range, queries, rows);
}

inline void attend(const Call& call, const Tile& tile, int first_page, int last_page, float* partial, void* scratch) {
  const PagedKV& kv = call.kv;
  const Side keys(call, true, tile.sequence, tile.head), values(call, false, tile.sequence, tile.head);
  Query* const queries = static_cast<Query*>(scratch);
  for (int r = 0; r < tile.rows; r++) {
    begin_query(call, tile, tile.first_row + r, queries[r]);
    if (keys.has_codes(first_page) && !has_float_rows(kv.keys.family)) round_query(kv, tile, queries[r]);
  }

  for (int page = first_page; page < last_page; page++) {
    for (int r = 0; r < tile.rows; r += kBlockRows) {
      attend_page(call, keys, values, page, min(page + 1, last_page - 1), queries + r, min(kBlockRows, tile.rows - r));
    }
  }

  const int width = kv.values.width;
  for (Query* query = queries; query < queries + tile.rows; query++, partial += partial_floats(width)) {
    if (kv.values.family == Family::kPack && values.has_codes(first_page)) unrotate(query->rotated_sum, width);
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
