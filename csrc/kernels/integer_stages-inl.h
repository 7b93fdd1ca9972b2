// Scoring keys and summing values for one page of int8 or of a pack format.
#pragma once

#include "kernels/floats-inl.h"
#include "kernels/lanes-inl.h"

namespace kvpack::KVPACK_ISA {

struct IntegerPage {
  Format format;
  int width;
  const uint8_t* codes;
  uintptr_t ahead;  // the page that is read next
  float static_scale;

  const uint8_t* scales() const { return codes + code_bytes(format, width); }
  const uint8_t* mean() const { return scales() + 2 * kPageTokens; }
  float zero_code() const { return is_pack(format) ? ((1 << code_bits(format)) - 1) / 2.f : 128; }

  KVPACK_INLINE void load_scales(Floats (&out)[kPageVectors]) const {
    const uint8_t* from = scales();
    KVPACK_UNROLL
    for (int i = 0; i < kPageVectors; i++) {
      out[i] =
          is_pack(format) ? Floats(load_high_words(from + 2 * kLanes * i) >> 1) : load<Floats>(from + 4 * kLanes * i);
    }
  }

  KVPACK_INLINE void prefetch_scales(bool keys) const {
    const int end = page_bytes(format, width, keys);
    for (int at = code_bytes(format, width); at < end; at += 64) prefetch(ahead + at);
  }
};

// As many vectors of lanes as there are registers for.
constexpr int lane_vectors(int rows) { return rows <= 2 ? 4 : kAccumulators / kBlockRows; }

template <int kRows>
KVPACK_INLINE void score_mean(const IntegerPage& page, const Query* queries, Floats (&scores)[kRows]) {
  const uint8_t* const mean = page.mean();
  for (int c = 0; c < page.width; c += kStrip) {
    Floats strip[kStripVectors];
    load_strip<Format::kFloat16>(mean, c, strip);
    KVPACK_UNROLL
    for (int i = 0; i < kRows * kStripVectors; i++) {
      const int r = i % kRows, v = i / kRows;
      scores[r] = fma(strip[v], load<Floats>(queries[r].plain + c + v * kLanes), scores[r]);
    }
  }
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) scores[r] = sum_lanes(scores[r]);
}

// Sets all 64 scores.
template <int kBits, bool kFine, int kRows>
KVPACK_STAGE void score_integers(const IntegerPage page, Query* queries) {
  constexpr int kVectors = lane_vectors(kRows), kStride = 4 * kPageTokens;
  constexpr auto kRounded = kFine ? &Query::fine : &Query::coarse;
  page.prefetch_scales(true);
  Floats scales[kPageVectors], means[kRows] = {};
  page.load_scales(scales);
  if (is_pack(page.format)) score_mean<kRows>(page, queries, means);
  float offsets[kRows];
  for (int r = 0; r < kRows; r++) offsets[r] = page.zero_code() * (queries[r].*kRounded).sum;

  const int quads = page.width / 4 / group_quads(kBits) * group_quads(kBits);
  const uint32_t* const slots = (queries->*kRounded).slots;
  uintptr_t ahead = page.ahead;
  for (int token = 0; token < kPageTokens; token += kVectors * kLanes) {
    LaneDots<kBits, kFine ? Weights::kWords : Weights::kSignedBytes, kRows, kVectors> dots;
    if (kBits != 3 || quads) dots.add(page.codes + 4 * token, kStride, slots, quads, ahead);
    if constexpr (kBits == 3) {
      if (4 * quads < page.width) dots.add_folded(page.codes + quads * kStride * 3 / 8, token, slots + 4 * quads);
    }
    KVPACK_UNROLL
    for (int i = 0; i < kRows * kVectors; i++) {
      const int r = i / kVectors, v = i % kVectors;
      const Floats levels = (to_floats(dots.sums[r][v]) - offsets[r]) * (queries[r].*kRounded).step;
      store(queries[r].scores + token + v * kLanes, fma(levels, scales[token / kLanes + v], means[r]));
    }
  }
}

KVPACK_INLINE void hide_outside(Range range, Floats (&scales)[kPageVectors]) {
  for (int i = 0; i < kPageVectors; i++) scales[i] = lanes_within(i, range) ? scales[i] : Floats{};
}

// Returns the step for rounding the products. They are never negative, and as bits NaN is the largest.
template <Weights kWeights, int kLargestCode>
KVPACK_INLINE Floats scale_probabilities(const Query& query, const Floats (&scales)[kPageVectors], float* products) {
  constexpr float kPeakPerSum = largest_weight(kWeights) * step_per_sum(kPageTokens, kLargestCode, UINT16_MAX);
  constexpr bool kCouldOverflow = kNarrowSums && kWeights != Weights::kWords && kPeakPerSum * kPageTokens / 2 > 1;
  Uints peak = {};
  Floats sum = {};
  KVPACK_UNROLL
  for (int i = 0; i < kPageVectors; i++) {
    const Floats product = load<Floats>(query.scores + i * kLanes) * scales[i];
    store(products + i * kLanes, product);
    peak = max(peak, Uints(product)), sum = i ? sum + product : product;
  }
  // Each half takes in kLanes / 2 of these lanes.
  if (kCouldOverflow) peak = max(peak, Uints(sum * (kPeakPerSum * kLanes / 2)));
  return step_for<kWeights>(peak);
}

// Adds the values of the tokens in `range`. The scales of the others may be anything, even NaN.
template <int kBits, bool kFine, int kRows>
KVPACK_STAGE void sum_integers(const IntegerPage page, Range range, Query* queries) {
  constexpr Weights kWeights = kFine ? Weights::kWords : Weights::kUnsignedBytes;
  page.prefetch_scales(false);
  Floats scales[kPageVectors];
  page.load_scales(scales);
  if (range.last - range.first < kPageTokens) hide_outside(range, scales);
  alignas(64) float weights[kRows][kPageTokens];
  Floats steps[kRows];
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++)
    steps[r] = scale_probabilities<kWeights, (1 << kBits) - 1>(queries[r], scales, weights[r]);
  float offsets[kRows];
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    round_weights<kWeights>(weights[r], kPageTokens, steps[r], queries[r].probabilities);
    offsets[r] = page.zero_code() * queries[r].probabilities.sum - LaneDots<kBits, kWeights, 1, 1>::kMissing;
  }

  const auto target = is_pack(page.format) ? &Query::rotated_sum : &Query::sum;
  uintptr_t ahead = page.ahead;
  int channel = 0;
  const auto add_channels = [&](auto vectors) __attribute__((always_inline)) {
    constexpr int kVectors = vectors;
    for (; channel + kVectors * kLanes <= page.width; channel += kVectors * kLanes) {
      LaneDots<kBits, kWeights, kRows, kVectors> dots;
      dots.add(page.codes + 4 * channel, 4 * page.width, queries->probabilities.slots, kPageTokens / 4, ahead);
      KVPACK_UNROLL
      for (int i = 0; i < kRows * kVectors; i++) {
        const int r = i / kVectors, v = i % kVectors;
        float* sum = queries[r].*target + channel + v * kLanes;
        store(sum,
              fma(to_floats(dots.sums[r][v]) - offsets[r], splat(queries[r].probabilities.step), load<Floats>(sum)));
      }
    }
  };
  add_channels(Constant<lane_vectors(kRows)>{});
  if constexpr (lane_vectors(kRows) * kLanes > 16) add_channels(Constant<16 / kLanes>{});
}

}  // namespace kvpack::KVPACK_ISA
