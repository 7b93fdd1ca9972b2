// Scoring keys and summing values for one page of int8 or of a pack format.
#pragma once

#include "kernels/floats-inl.h"
#include "kernels/lanes-inl.h"

namespace kvpack::KVPACK_ISA {

// The coded pages of a run. The scales of the tokens outside its range may be anything, even NaN.
struct IntegerRun : Run {
  const Format& format;
  int width;
  float static_scale;
  const uint8_t* const* codes;  // by page
  const Ahead* ahead;           // likewise

  bool is_pack() const { return format.family == Family::kPack; }
  const uint8_t* scales(int page) const { return codes[page] + code_bytes(format, width); }
  float zero_code() const { return is_pack() ? ((1 << format.bits) - 1) / 2.f : 128; }
  IntegerRun only(int page) const {
    return {{first_page + page, 1, range}, format, width, static_scale, codes + page, ahead + page};
  }

  KVPACK_INLINE void hide_outside_range(PageFloats& scales) const {
    if (__builtin_expect(range.last - range.first == kPageTokens, 1)) return;
    KVPACK_UNROLL
    for (int i = 0; i < kPageVectors; i++) scales[i] = lanes_within(i, range) ? scales[i] : Floats{};
  }

  KVPACK_INLINE void load_scales(int page, PageFloats& out) const {
    const uint8_t* from = scales(page);
    if (is_pack()) {
      KVPACK_UNROLL
      for (int i = 0; i < kPageVectors; i++) out[i] = Floats(load_high_words(from + 2 * kLanes * i) >> 1);
    } else {
      KVPACK_UNROLL
      for (int i = 0; i < kPageVectors; i++) out[i] = load<Floats>(from + 4 * kLanes * i);
    }
    hide_outside_range(out);
  }
};

// As many vectors of lanes as there are registers for.
constexpr int lane_vectors(int rows) { return rows <= 2 ? 4 : kAccumulators / kBlockRows; }

// Scores each page's mean key, which int8 lacks.
template <int kRows>
KVPACK_STAGE void score_means(const IntegerRun& run, const Block block) {
  const int width = run.is_pack() ? run.width : 0;
  for (int page = 0; page < run.pages; page++) {
    const uint8_t* const mean = run.scales(page) + 2 * kPageTokens;
    Floats products[kRows] = {};
    for (int c = 0; c < width; c += kStrip) {
      Floats strip[kStripVectors];
      load_strip<Dtype::kFloat16>(mean, c, strip);
      KVPACK_UNROLL
      for (int i = 0; i < kRows * kStripVectors; i++) {
        const int r = i % kRows, v = i / kRows;
        products[r] = fma(strip[v], load<Floats>(block.queries[r].plain + c + v * kLanes), products[r]);
      }
    }
    const Four scores = first_four(reduce_rows(products, Add{}));
    KVPACK_UNROLL
    for (int r = 0; r < kRows; r++) block.rows_of(page)[r].mean_score = scores[r];
  }
}

// The high digit sets all 64 scores of each page, and the low one corrects those in the run's range.
template <int kBits, int kRows>
KVPACK_STAGE void score_integers(const IntegerRun& run, Digit digit, const Block block) {
  constexpr int kVectors = lane_vectors(kRows), kStride = 4 * kPageTokens;
  constexpr Weights kWeights = kBits == 8 ? Weights::kWords : Weights::kSignedBytes;
  constexpr bool kMayFold = group_quads(kBits) == 8;
  if (digit == kHigh) score_means<kRows>(run, block);
  const int width = run.width, quads = width / 4 / group_quads(kBits) * group_quads(kBits);
  const uint32_t* const slots = block.queries->rounded[digit].slots;
  float steps[kRows], offsets[kRows];
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    const RoundedQuery& weights = block.queries[r].rounded[digit];
    steps[r] = weights.step, offsets[r] = -run.zero_code() * weights.sum * weights.step;
  }
  keep_in_memory(steps), keep_in_memory(offsets);
  for (int page = 0; page < run.pages; page++) {
    PageFloats scales;
    run.load_scales(page, scales);
    const uint8_t* const codes = run.codes[page];
    Ahead ahead = run.ahead[page];
    PageRow* const rows = block.rows_of(page);
    for (int token = 0; token < kPageTokens; token += kVectors * kLanes) {
      LaneDots<Query, kBits, kWeights, kRows, kVectors> dots;
      if (!kMayFold || quads) dots.add(codes + 4 * token, kStride, slots, quads, ahead);
      if constexpr (kMayFold) {
        if (4 * quads < width) dots.add_folded(codes + quads * kStride * kBits / 8, token, slots + quads);
      }
      const auto finish = [&](bool correcting) __attribute__((always_inline)) {
        KVPACK_UNROLL
        for (int r = 0; r < kRows; r++) {
          const Floats step = splat(steps[r]), offset = splat(offsets[r]), mean = splat(rows[r].mean_score);
          KVPACK_UNROLL
          for (int v = 0; v < kVectors; v++) {
            float* const scores = rows[r].scores + token + v * kLanes;
            const Floats levels = fma(to_floats(dots.sums[r][v]), step, offset);
            store(scores, fma(levels, scales[token / kLanes + v], correcting ? load<Floats>(scores) : mean));
          }
        }
      };
      kBits < 8 && digit == kLow ? finish(true) : finish(false);
    }
  }
}

template <Weights kWeights, Digit kDigit, int kRows>
KVPACK_STAGE void round_weights(const IntegerRun& run, const Block block) {
  const Floats zero_code = splat(run.zero_code()),
               missing = splat(-LaneDots<PageRow, 4, kWeights, 1, 1>::kMissing / kLanes);
  for (int page = 0; page < run.pages; page++) {
    PageFloats scales;
    run.load_scales(page, scales);
    PageRow* const rows = block.rows_of(page);
    KVPACK_UNROLL
    for (int r = 0; r < kRows; r++) {
      const Floats inverse = splat(rows[r].inverse_step);
      const Uints sum = round_probabilities<kWeights, kDigit>(
          [&](int i) { return load<Floats>(rows[r].scores + i * kLanes) * scales[i]; }, [&](int) { return inverse; },
          kDither.of(run.first_page + page, kDigit, rows[r]), rows[r].slots);
      Floats& zero_point = block.queries[r].zero_point;
      zero_point = fma(fma(to_floats(sum), zero_code, missing), splat(rows[r].step), zero_point);
    }
  }
}

// Returns whether any page needs a low digit.
template <Weights kWeights, int kRows>
KVPACK_STAGE bool plan_weights(const IntegerRun& run, float peak_per_sum, const Block block) {
  for (int page = 0; page < run.pages; page++) {
    PageFloats scales;
    run.load_scales(page, scales);
    choose_steps<kWeights, kRows>(block.queries, block.rows_of(page), scales, scales, peak_per_sum);
  }
  bool any = false;
  for (int r = 0; kWeights != Weights::kWords && r < kRows; r++) any |= assign_low_digits(block.from(0, r), run.pages);
  return any;
}

constexpr Weights value_weights(int bits) { return bits == 8 ? Weights::kWords : Weights::kUnsignedBytes; }

template <int kBits, int kRows>
KVPACK_STAGE void sum_digit(const IntegerRun& run, const Block block) {
  constexpr Weights kWeights = value_weights(kBits);
  const auto target = run.is_pack() ? &Query::rotated_sum : &Query::sum;
  const int width = run.width;
  for (int page = 0; page < run.pages; page++) {
    const PageRow* const rows = block.rows_of(page);
    const uint8_t* const codes = run.codes[page];
    Ahead ahead = run.ahead[page];
    int channel = 0;
    const auto add_channels = [&](auto vectors) __attribute__((always_inline)) {
      constexpr int kVectors = vectors;
      for (; channel + kVectors * kLanes <= width; channel += kVectors * kLanes) {
        LaneDots<PageRow, kBits, kWeights, kRows, kVectors> dots;
        dots.add(codes + 4 * channel, 4 * width, rows->slots, kPageTokens / 4, ahead);
        KVPACK_UNROLL
        for (int r = 0; r < kRows; r++) {
          const Floats step = splat(rows[r].step);
          KVPACK_UNROLL
          for (int v = 0; v < kVectors; v++) {
            float* sum = block.queries[r].*target + channel + v * kLanes;
            store(sum, fma(to_floats(dots.sums[r][v]), step, load<Floats>(sum)));
          }
        }
      }
    };
    add_channels(Constant<lane_vectors(kRows)>{});
    if constexpr (lane_vectors(kRows) * kLanes > 16) add_channels(Constant<16 / kLanes>{});
  }
}

// Calls add(page, row) for each pair that has a low digit, with the page as a run and the row as a block.
inline void for_each_low_digit(const IntegerRun& run, const Block& block, int rows,
                               void (*add)(const IntegerRun&, const Block&)) {
  for (int page = 0; page < run.pages; page++) {
    for (int r = 0; r < rows; r++) {
      if (!block.rows_of(page)[r].has_low_digit) continue;
      block.rows_of(page)[r].step /= kLowUnits;
      add(run.only(page), block.from(page, r));
    }
  }
}

template <int kBits>
void sum_low_digit(const IntegerRun& page, const Block& row) {
  round_weights<value_weights(kBits), kLow, 1>(page, row);
  sum_digit<kBits, 1>(page, row);
}

template <int kBits, int kRows>
void sum_integers(const IntegerRun& run, const Block block) {
  const bool low_digits = plan_weights<value_weights(kBits), kRows>(run, peak_per_lane_sum((1 << kBits) - 1), block);
  round_weights<value_weights(kBits), kHigh, kRows>(run, block);
  sum_digit<kBits, kRows>(run, block);
  if constexpr (kBits < 8) {
    if (low_digits) for_each_low_digit(run, block, kRows, sum_low_digit<kBits>);
  }
}

}  // namespace kvpack::KVPACK_ISA
