// Scoring keys and summing values for one page of an FP4 format. A byte shuffle turns the codes into integers.
#pragma once

#include "kernels/integer_stages-inl.h"

namespace kvpack::KVPACK_ISA {

// What kStrip scale bytes stand for, short of the static scale.
KVPACK_INLINE void load_block_scales(Format format, const uint8_t* bytes, Floats* out) {
  if (format == Format::kNvfp4) {
    load_strip<Format::kFp8E4M3>(bytes, 0, out);
    for (int v = 0; v < kStripVectors; v++) out[v] *= kE4M3Factor;
    return;
  }
  // Byte 0 is the subnormal 2^-127, and byte 255 is NaN: both have the top bit of a bfloat16's fraction set.
  const Words exponent = load_bytes(bytes) << 7 & 0x7F80;
  const Words bfloats = exponent | (Words((exponent == 0) | (exponent == 0x7F80)) & 0x40);
  load_strip<Format::kBFloat16>(reinterpret_cast<const uint8_t*>(&bfloats), 0, out);
}

KVPACK_INLINE void load_block_scales(const IntegerPage& page, int block, Floats (&out)[kPageVectors]) {
  const uint8_t* const bytes = page.scales() + block * kPageTokens;
  KVPACK_UNROLL
  for (int token = 0; token < kPageTokens; token += kStrip)
    load_block_scales(page.format, bytes + token, out + token / kLanes);
}

// Sets all 64 scores. These keys are neither balanced nor rotated, so a query in bytes would be too coarse.
template <int kRows>
KVPACK_STAGE void score_fp4(const IntegerPage page, Query* queries) {
  constexpr int kVectors = lane_vectors(kRows), kStride = 4 * kPageTokens;
  const int block = fp4_block(page.format);
  page.prefetch_scales(true);
  Floats scores[kRows][kPageVectors] = {};
  uintptr_t ahead = page.ahead;
  for (int channel = 0, index = 0; channel < page.width; channel += block, index++) {
    Floats scales[kPageVectors];
    load_block_scales(page, index, scales);
    for (int first = 0; first < kPageVectors; first += kVectors) {
      LaneDots<4, Weights::kWords, kRows, kVectors, true> dots;
      dots.add(page.codes + channel / 8 * kStride + 4 * kLanes * first, kStride, queries->fine.slots + channel,
               block / 4, ahead);
      KVPACK_UNROLL
      for (int i = 0; i < kRows * kVectors; i++) {
        const int r = i / kVectors, v = first + i % kVectors;
        scores[r][v] =
            fma(to_floats(dots.sums[r][i % kVectors]) - queries[r].block_offsets[index], scales[v], scores[r][v]);
      }
    }
  }
  for (int r = 0; r < kRows; r++) {
    const float unit = queries[r].fine.step * page.static_scale / 2;
    for (int v = 0; v < kPageVectors; v++) store(queries[r].scores + v * kLanes, scores[r][v] * unit);
  }
}

// Each block of channels has its own weights, the probabilities times its scales, but all share one step.
template <bool kFine, int kRows>
KVPACK_STAGE void sum_fp4(const IntegerPage page, Range range, Query* queries) {
  constexpr Weights kWeights = kFine ? Weights::kWords : Weights::kUnsignedBytes;
  using Dots = LaneDots<4, kWeights, kRows, 16 / kLanes, true>;
  const int block = fp4_block(page.format), blocks = page.width / block;
  page.prefetch_scales(false);
  Floats scales[kMaxWidth / 16][kPageVectors], largest[kPageVectors] = {};
  for (int index = 0; index < blocks; index++) {
    load_block_scales(page, index, scales[index]);
    if (range.last - range.first < kPageTokens) hide_outside(range, scales[index]);
    for (int v = 0; v < kPageVectors; v++) largest[v] = Floats(max(Uints(largest[v]), Uints(scales[index][v])));
  }
  alignas(64) float shares[kRows][kPageTokens];  // the probabilities, in steps
  float units[kRows];
  for (int r = 0; r < kRows; r++) {
    const Floats step = scale_probabilities<kWeights, 2 * kE2M1Zero>(queries[r], largest, shares[r]),
                 inverse = inverse_of(step);
    for (int i = 0; i < kPageTokens; i += kLanes) store(shares[r] + i, load<Floats>(queries[r].scores + i) * inverse);
    units[r] = step[0] * page.static_scale / 2;
  }

  uintptr_t ahead = page.ahead;
  for (int index = 0; index < blocks; index++) {
    float offsets[kRows];
    KVPACK_UNROLL
    for (int r = 0; r < kRows; r++) {
      const auto scale = [&](int token) { return scales[index][token / kLanes]; };
      offsets[r] = kE2M1Zero * round_weights<kWeights>(shares[r], kPageTokens, scale, queries[r].probabilities.slots) -
                   Dots::kMissing;
    }
    for (int channel = index * block; channel < (index + 1) * block; channel += 16) {
      Dots dots;
      dots.add(page.codes + 4 * channel, 4 * page.width, queries->probabilities.slots, kPageTokens / 4, ahead);
      KVPACK_UNROLL
      for (int i = 0; i < kRows * 16 / kLanes; i++) {
        const int r = i % kRows, v = i / kRows;
        float* sum = queries[r].sum + channel + v * kLanes;
        store(sum, fma(to_floats(dots.sums[r][v]) - offsets[r], splat(units[r]), load<Floats>(sum)));
      }
    }
  }
}

}  // namespace kvpack::KVPACK_ISA
