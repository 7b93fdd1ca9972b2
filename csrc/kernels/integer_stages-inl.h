// Scoring keys and summing values for one page of int8 or of a pack format.
#pragma once

#include "kernels/floats-inl.h"
#include "kernels/lanes-inl.h"

namespace kvpack::KVPACK_ISA {

struct IntegerPage {
  const Format& format;
  int width;
  float static_scale;
  const uint8_t* codes;
  Range range;      // the tokens that count. The scales of the others may be anything, even NaN.
  uintptr_t ahead;  // the page that is read next
  const float* dither;

  bool is_pack() const { return format.family == Family::kPack; }
  const uint8_t* scales() const { return codes + code_bytes(format, width); }
  const uint8_t* mean() const { return scales() + 2 * kPageTokens; }
  float zero_code() const { return is_pack() ? ((1 << format.bits) - 1) / 2.f : 128; }

  KVPACK_INLINE void hide_outside_range(PageFloats& scales) const {
    if (range.last - range.first == kPageTokens) return;
    KVPACK_UNROLL
    for (int i = 0; i < kPageVectors; i++) scales[i] = lanes_within(i, range) ? scales[i] : Floats{};
  }

  KVPACK_INLINE void load_scales(PageFloats& out) const {
    const uint8_t* from = scales();
    if (is_pack()) {
      KVPACK_UNROLL
      for (int i = 0; i < kPageVectors; i++) out[i] = Floats(load_high_words(from + 2 * kLanes * i) >> 1);
    } else {
      KVPACK_UNROLL
      for (int i = 0; i < kPageVectors; i++) out[i] = load<Floats>(from + 4 * kLanes * i);
    }
    hide_outside_range(out);
  }

  KVPACK_INLINE void prefetch_scales(int bytes) const {
    const uintptr_t first = ahead + code_bytes(format, width);
    for (int at = 0; at < bytes; at += 64) prefetch(first + at);
  }
};

// As many vectors of lanes as there are registers for.
constexpr int lane_vectors(int rows) { return rows <= 2 ? 4 : kAccumulators / kBlockRows; }

// Sets all 64 scores to that of the page's mean key, which int8 lacks.
template <int kRows>
KVPACK_STAGE void score_mean(const IntegerPage& page, Query* queries) {
  const uint8_t* const mean = page.mean();
  const int width = page.is_pack() ? page.width : 0;
  page.prefetch_scales(page.is_pack() ? 2 * (kPageTokens + width) : 4 * kPageTokens);
  Floats products[kRows] = {};
  for (int c = 0; c < width; c += kStrip) {
    Floats strip[kStripVectors];
    load_strip<Dtype::kFloat16>(mean, c, strip);
    KVPACK_UNROLL
    for (int i = 0; i < kRows * kStripVectors; i++) {
      const int r = i % kRows, v = i / kRows;
      products[r] = fma(strip[v], load<Floats>(queries[r].plain + c + v * kLanes), products[r]);
    }
  }
  const Floats scores = reduce_rows(products, Add{});
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    for (int i = 0; i < kPageTokens; i += kLanes) store(queries[r].scores + i, splat(scores[r]));
  }
}

// Adds one digit's part to the scores in the page's range.
template <int kBits, int kRows>
KVPACK_STAGE void score_digit(const IntegerPage& page, Digit digit, Query* queries) {
  constexpr int kVectors = lane_vectors(kRows), kStride = 4 * kPageTokens;
  constexpr Weights kWeights = kBits == 8 ? Weights::kWords : Weights::kSignedBytes;
  constexpr bool kMayFold = group_quads(kBits) == 8;
  PageFloats scales;
  page.load_scales(scales);
  const uint8_t* const codes = page.codes;
  const int width = page.width, quads = width / 4 / group_quads(kBits) * group_quads(kBits);
  const float zero_code = page.zero_code();
  const uint32_t* const slots = queries->rounded[digit].slots;
  uintptr_t ahead = page.ahead;
  for (int token = 0; token < kPageTokens; token += kVectors * kLanes) {
    LaneDots<kBits, kWeights, kRows, kVectors> dots;
    if (!kMayFold || quads) dots.add(codes + 4 * token, kStride, slots, quads, ahead);
    if constexpr (kMayFold) {
      if (4 * quads < width) dots.add_folded(codes + quads * kStride * kBits / 8, token, slots + quads);
    }
    KVPACK_UNROLL
    for (int r = 0; r < kRows; r++) {
      const Rounded<kMaxWidth>& weights = queries[r].rounded[digit];
      const Floats step = splat(weights.step), offset = splat(-zero_code * weights.sum * weights.step);
      KVPACK_UNROLL
      for (int v = 0; v < kVectors; v++) {
        float* const scores = queries[r].scores + token + v * kLanes;
        const Floats levels = fma(to_floats(dots.sums[r][v]), step, offset);
        store(scores, fma(levels, scales[token / kLanes + v], load<Floats>(scores)));
      }
    }
  }
}

// The high digit sets all 64 scores, and the low one corrects those in the page's range.
template <int kBits, int kRows>
void score_integers(const IntegerPage& page, Digit digit, Query* queries) {
  if (digit == kHigh) score_mean<kRows>(page, queries);
  score_digit<kBits, kRows>(page, digit, queries);
}

inline void round_low_digit(const IntegerPage& page, float inverse_step, Query& query) {
  PageFloats scales;
  page.load_scales(scales);
  const Uints sums = round_probabilities<Weights::kUnsignedBytes>(query, kLow, scales, inverse_step, page.dither);
  query.probabilities[kLow].sum = sum_lanes(sums)[0];
  query.probabilities[kLow].step = query.probabilities[kHigh].step / kLowUnits;
}

template <Weights kWeights, int kRows>
KVPACK_STAGE void round_high_digits(const IntegerPage& page, float peak_per_sum, Query* queries,
                                    PageSteps<kRows>& steps) {
  page.prefetch_scales(page.is_pack() ? 2 * kPageTokens : 4 * kPageTokens);
  PageFloats scales;
  page.load_scales(scales);
  choose_steps<kWeights>(queries, scales, scales, peak_per_sum, steps);
  Uints sums[kRows];
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    const float* const dither = steps.has_low_digit[r] ? kDither.none : page.dither;
    sums[r] = round_probabilities<kWeights>(queries[r], kHigh, scales, steps.inverse[r], dither);
  }
  const Floats totals = to_floats(reduce_rows(sums, Add{}));
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) queries[r].probabilities[kHigh].sum = totals[r];
}

constexpr Weights value_weights(int bits) { return bits == 8 ? Weights::kWords : Weights::kUnsignedBytes; }

template <int kBits, int kRows>
KVPACK_STAGE void sum_digit(const IntegerPage& page, Digit digit, Query* queries) {
  constexpr Weights kWeights = value_weights(kBits);
  float offsets[kRows], steps[kRows];
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    const Rounded<kPageTokens>& weights = queries[r].probabilities[digit];
    offsets[r] = page.zero_code() * weights.sum - LaneDots<kBits, kWeights, 1, 1>::kMissing, steps[r] = weights.step;
  }
  const auto target = page.is_pack() ? &Query::rotated_sum : &Query::sum;
  const uint8_t* const codes = page.codes;
  const int width = page.width;
  uintptr_t ahead = page.ahead;
  int channel = 0;
  const auto add_channels = [&](auto vectors) __attribute__((always_inline)) {
    constexpr int kVectors = vectors;
    for (; channel + kVectors * kLanes <= width; channel += kVectors * kLanes) {
      LaneDots<kBits, kWeights, kRows, kVectors> dots;
      dots.add(codes + 4 * channel, 4 * width, queries->probabilities[digit].slots, kPageTokens / 4, ahead);
      KVPACK_UNROLL
      for (int i = 0; i < kRows * kVectors; i++) {
        const int r = i / kVectors, v = i % kVectors;
        float* sum = queries[r].*target + channel + v * kLanes;
        store(sum, fma(to_floats(dots.sums[r][v]) - offsets[r], splat(steps[r]), load<Floats>(sum)));
      }
    }
  };
  add_channels(Constant<lane_vectors(kRows)>{});
  if constexpr (lane_vectors(kRows) * kLanes > 16) add_channels(Constant<16 / kLanes>{});
}

template <int kBits, int kRows>
void sum_integers(const IntegerPage& page, Query* queries) {
  PageSteps<kRows> steps;
  round_high_digits<value_weights(kBits)>(page, peak_per_lane_sum((1 << kBits) - 1), queries, steps);
  sum_digit<kBits, kRows>(page, kHigh, queries);
  for (int r = 0; r < kRows; r++) {
    if (!steps.has_low_digit[r]) continue;
    round_low_digit(page, steps.inverse[r], queries[r]);
    sum_digit<kBits, 1>(page, kLow, queries + r);
  }
}

}  // namespace kvpack::KVPACK_ISA
