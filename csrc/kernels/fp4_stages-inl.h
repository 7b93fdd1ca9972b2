// Scoring keys and summing values for one page of an FP4 format. A byte shuffle turns the codes into integers.
#pragma once

#include "kernels/integer_stages-inl.h"

namespace kvpack::KVPACK_ISA {

// What kStrip scale bytes stand for, short of the static scale.
KVPACK_INLINE void load_block_scales(BlockScale kind, const uint8_t* bytes, Floats* out) {
  if (kind == BlockScale::kE4M3) {
    load_strip<Dtype::kFp8E4M3>(bytes, 0, out);
    for (int v = 0; v < kStripVectors; v++) out[v] *= kE4M3Factor;
    return;
  }
  // Byte 0 is the subnormal 2^-127, and byte 255 is NaN: both have the top bit of a bfloat16's fraction set.
  const Words exponent = load_bytes(bytes) << 7 & 0x7F80;
  const Words bfloats = exponent | (Words((exponent == 0) | (exponent == 0x7F80)) & 0x40);
  load_strip<Dtype::kBFloat16>(reinterpret_cast<const uint8_t*>(&bfloats), 0, out);
}

KVPACK_INLINE void load_block_scales(const IntegerPage& page, int block, PageFloats& out) {
  const uint8_t* const bytes = page.scales() + block * kPageTokens;
  KVPACK_UNROLL
  for (int token = 0; token < kPageTokens; token += kStrip)
    load_block_scales(page.format.block_scale, bytes + token, out + token / kLanes);
}

// Sets all 64 scores. These keys are neither balanced nor rotated, so a query in bytes would be too coarse.
template <int kRows>
KVPACK_STAGE void score_fp4(const IntegerPage& page, Digit, Query* queries) {
  constexpr int kVectors = lane_vectors(kRows), kStride = 4 * kPageTokens;
  const int block = page.format.scale_block;
  page.prefetch_scales(kPageTokens * page.width / block);
  Floats scores[kRows][kPageVectors] = {};
  uintptr_t ahead = page.ahead;
  for (int channel = 0, index = 0; channel < page.width; channel += block, index++) {
    Floats scales[kPageVectors];
    load_block_scales(page, index, scales);
    for (int first = 0; first < kPageVectors; first += kVectors) {
      LaneDots<4, Weights::kWords, kRows, kVectors, true> dots;
      dots.add(page.codes + channel / 8 * kStride + 4 * kLanes * first, kStride,
               queries->rounded[kHigh].slots + channel, block / 4, ahead);
      KVPACK_UNROLL
      for (int i = 0; i < kRows * kVectors; i++) {
        const int r = i / kVectors, v = first + i % kVectors;
        scores[r][v] =
            fma(to_floats(dots.sums[r][i % kVectors]) - queries[r].block_offsets[index], scales[v], scores[r][v]);
      }
    }
  }
  for (int r = 0; r < kRows; r++) {
    const float unit = queries[r].rounded[kHigh].step * page.static_scale / 2;
    for (int v = 0; v < kPageVectors; v++) store(queries[r].scores + v * kLanes, scores[r][v] * unit);
  }
}

// Each block of channels has its own weights, the probabilities times its scales, but all share one step.
template <Digit kDigit, int kRows>
KVPACK_STAGE void sum_fp4_digit(const IntegerPage& page, const PageFloats* scales, const PageSteps<kRows>& steps,
                                Query* queries) {
  constexpr Weights kWeights = Weights::kUnsignedBytes;
  using Dots = LaneDots<4, kWeights, kRows, 16 / kLanes, true>;
  const int block = page.format.scale_block, width = page.width;
  float units[kRows];
  const float* dithers[kRows];
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    units[r] = queries[r].probabilities[kHigh].step * page.static_scale / (kDigit == kLow ? 2 * kLowUnits : 2);
    dithers[r] = steps.has_low_digit[r] ? kDither.none : page.dither;
  }
  uintptr_t ahead = page.ahead;
  for (int first = 0; first < width; first += block, scales++) {
    Uints sums[kRows];
    KVPACK_UNROLL
    for (int r = 0; r < kRows; r++) {
      sums[r] = round_probabilities<kWeights>(queries[r], kDigit, *scales, steps.inverse[r], dithers[r]);
    }
    const Floats offsets = float{kE2M1Zero} * to_floats(reduce_rows(sums, Add{})) - Dots::kMissing;
    for (int channel = first; channel < first + block; channel += 16) {
      Dots dots;
      dots.add(page.codes + 4 * channel, 4 * width, queries->probabilities[kDigit].slots, kPageTokens / 4, ahead);
      KVPACK_UNROLL
      for (int i = 0; i < kRows * 16 / kLanes; i++) {
        const int r = i % kRows, v = i / kRows;
        float* sum = queries[r].sum + channel + v * kLanes;
        store(sum, fma(to_floats(dots.sums[r][v]) - offsets[r], splat(units[r]), load<Floats>(sum)));
      }
    }
  }
}

template <int kRows>
KVPACK_STAGE void sum_fp4(const IntegerPage& page, Query* queries) {
  const int blocks = page.width / page.format.scale_block;
  page.prefetch_scales(kPageTokens * blocks);
  PageFloats scales[kMaxWidth / 16], largest = {}, mean = {};
  const Floats share = splat(1.f / blocks);
  for (int index = 0; index < blocks; index++) {
    load_block_scales(page, index, scales[index]);
    page.hide_outside_range(scales[index]);
    KVPACK_UNROLL
    for (int v = 0; v < kPageVectors; v++) {
      largest[v] = Floats(max(Uints(largest[v]), Uints(scales[index][v])));
      mean[v] = fma(scales[index][v], share, mean[v]);
    }
  }
  PageSteps<kRows> steps;
  choose_steps<Weights::kUnsignedBytes>(queries, largest, mean, peak_per_lane_sum(2 * kE2M1Zero), steps);
  sum_fp4_digit<kHigh>(page, scales, steps, queries);
  for (int r = 0; r < kRows; r++) {
    if (steps.has_low_digit[r]) sum_fp4_digit<kLow, 1>(page, scales, {{steps.inverse[r]}, {false}}, queries + r);
  }
}

}  // namespace kvpack::KVPACK_ISA
