// The running softmax between scoring a run's keys and summing its values.
#pragma once

#include "kernels/stages-inl.h"

namespace kvpack::KVPACK_ISA {

// The errors that a query in bytes leaves in the scores average out over many tokens, but not where one token holds
// much of the attention. A page is heavy, and gets the low digit too, if a token has over 2^-5 of the weight so far.
constexpr float kHeavyShareBits = 5;
// How far, in bits, scores may exceed `top` before the sums are rescaled.
constexpr float kHeadroomBits = 8;
constexpr float kLowestScore = -3e38f;

// `softcap` is in bits.
KVPACK_STAGE inline void cap_and_mask(const Query& query, int page, float softcap, float* scores) {
  const Range visible{query.visible.first - page * kPageTokens, query.visible.last - page * kPageTokens};
  for (int i = 0; i < kPageVectors; i++) {
    Floats x = load<Floats>(scores + i * kLanes);
    if (softcap != 0) x = softcap * tanh(x * (1 / softcap));
    store(scores + i * kLanes, lanes_within(i, visible) ? x : splat(-kInfinity));
  }
}

// For the first row of the block.
KVPACK_INLINE void finish_scores(const Run& run, const Block& row, float softcap) {
  const Range visible = row.queries->visible;
  const int base = run.first_page * kPageTokens;
  if (softcap == 0 && visible.first <= base && visible.last >= base + run.pages * kPageTokens) return;
  for (int page = 0; page < run.pages; page++) {
    cap_and_mask(*row.queries, run.first_page + page, softcap, row.rows_of(page)->scores);
  }
}

// The largest score of each lane, for the first row of the block.
KVPACK_INLINE Floats lane_peaks(const Block& row, int pages) {
  Floats peak = splat(-kInfinity);
  for (int page = 0; page < pages; page++) {
    const float* const scores = row.rows_of(page)->scores;
    Floats even = load<Floats>(scores), odd = load<Floats>(scores + kLanes);
    KVPACK_UNROLL
    for (int i = 2; i < kPageVectors; i += 2) {
      even = max(even, load<Floats>(scores + i * kLanes)), odd = max(odd, load<Floats>(scores + (i + 1) * kLanes));
    }
    peak = max(max(even, odd), peak);
  }
  return peak;
}

// The bits of a float are nearly its logarithm: these two are good to 6% and to 0.09.
KVPACK_INLINE Floats rough_exp2(Floats x) {
  return Floats(truncate(fma(at_least(-64, x), splat(0x1p23f), splat(127 * 0x1p23f))));
}
KVPACK_INLINE float rough_log2(Floats x) { return Ints(x)[0] * 0x1p-23f - 127; }

// The score from which a token is heavy, now that the row has also seen this run, whose largest score is `peak`.
KVPACK_INLINE float heavy_score(const Block& row, int pages, float peak) {
  const Query& query = *row.queries;
  const float top = max(peak, query.top);
  Floats total = query.total * rough_exp2(splat(query.top - top));
  for (int page = 0; page < pages; page++) {
    Floats sum = {};
    KVPACK_UNROLL
    for (int i = 0; i < kPageVectors; i++)
      sum += rough_exp2(load<Floats>(row.rows_of(page)->scores + i * kLanes) - top);
    total += sum;
  }
  return top + rough_log2(sum_lanes(total)) - kHeavyShareBits;
}

inline void raise_top(Query& query, float top, int value_width) {
  const Floats decay = exp2(splat(query.top - top)), squared = decay * decay;
  for (int c = 0; c < value_width; c += kLanes) {
    store(query.sum + c, load<Floats>(query.sum + c) * decay);
    store(query.rotated_sum + c, load<Floats>(query.rotated_sum + c) * decay);
  }
  query.signal = fma(query.signal, squared, splat(kLeastSignal)), query.noise *= squared[0], query.known_signal = 0;
  query.total *= decay, query.zero_point *= decay, query.top = top;
}

// Adds the query's low digit to the scores of the pages and rows that reach their limit.
inline void refine_heavy_pages(const Side& keys, const Run& run, const Block& block, int rows, Four limits,
                               float softcap) {
  for (int index = 0; index < run.pages; index++) {
    Floats peaks[kBlockRows];
    KVPACK_UNROLL
    for (int r = 0; r < kBlockRows; r++) peaks[r] = lane_peaks(block.from(index, min(r, rows - 1)), 1);
    const auto heavy = first_four(reduce_rows(peaks, Larger{})) > limits;
    const Run page{run.first_page + index, 1, run.range};
    for (int first = 0, last; first < rows; first = last + 1) {
      for (last = first; last < rows && heavy[last];) last++;
      if (first == last) continue;
      // Capped scores cannot be corrected, so they are made again.
      if (softcap != 0) keys.read(page, block.from(index, first), last - first);
      keys.add_low_digit(page, block.from(index, first), last - first);
      for (int r = first; r < last; r++) finish_scores(page, block.from(index, r), softcap);
    }
  }
}

// For a run in which some rows' `peaks` raised their alarms: refines the heavy pages, and updates `top` and `alarm`.
KVPACK_STAGE inline void answer_alarms(const Call& call, const Side& keys, const Run& run, const Block& block, int rows,
                                       Four peaks) {
  const bool rounded = has_query_digits(keys.format()) && keys.has_codes(run.first_page);
  Four limits = Four{} + kInfinity;
  bool heavy = false;
  for (int r = 0; rounded && r < rows; r++) {
    if (peaks[r] > block.queries[r].alarm) limits[r] = heavy_score(block.from(0, r), run.pages, peaks[r]);
    heavy |= peaks[r] > limits[r];
  }
  if (heavy) refine_heavy_pages(keys, run, block, rows, limits, call.options.softcap * kLog2E);
  for (int r = 0; r < rows; r++) {
    Query& query = block.queries[r];
    if (!(peaks[r] > query.alarm)) continue;
    const float peak = peaks[r] > limits[r] ? max_lanes(lane_peaks(block.from(0, r), run.pages))[0] : peaks[r];
    if (peak > query.top) raise_top(query, peak, call.kv.values.width);
    query.alarm = min(limits[r], query.top + kHeadroomBits);
  }
}

// Caps and masks the scores, and makes sure that they are exact enough and that their weights cannot overflow.
KVPACK_INLINE void review_scores(const Call& call, const Side& keys, const Run& run, const Block& block, int rows) {
  Floats lanes[kBlockRows];
  Four alarms = {};
  KVPACK_UNROLL
  for (int r = 0; r < kBlockRows; r++) {
    if (r < rows) finish_scores(run, block.from(0, r), call.options.softcap * kLog2E);
    lanes[r] = r < rows ? lane_peaks(block.from(0, r), run.pages) : Floats{};
    alarms[r] = r < rows ? block.queries[r].alarm : kInfinity;
  }
  const Four peaks = first_four(reduce_rows(lanes, Larger{}));
  const auto raised = peaks > alarms;
  if (raised[0] | raised[1] | raised[2] | raised[3]) answer_alarms(call, keys, run, block, rows, peaks);
}

// Turns the scores into weights.
template <bool kPrecise>
KVPACK_INLINE void weigh(Query& query, PageRow& row) {
  const float top = query.top;
  Floats total = {};
  KVPACK_UNROLL
  for (int i = 0; i < kPageVectors; i++) {
    const Floats weights = exp2<kPrecise>(load<Floats>(row.scores + i * kLanes) - top);
    store(row.scores + i * kLanes, weights);
    total = i ? total + weights : weights;
  }
  query.total += total;
}

}  // namespace kvpack::KVPACK_ISA
