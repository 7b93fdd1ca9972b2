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

KVPACK_INLINE void load_block_scales(const IntegerRun& run, int page, int block, PageFloats& out) {
  const uint8_t* const bytes = run.scales(page) + block * kPageTokens;
  KVPACK_UNROLL
  for (int token = 0; token < kPageTokens; token += kStrip)
    load_block_scales(run.format.block_scale, bytes + token, out + token / kLanes);
}

// Sets all 64 scores. These keys are neither balanced nor rotated, so a query in bytes would be too coarse.
template <int kRows>
KVPACK_STAGE void score_fp4(const IntegerRun& run, Digit, const Block block) {
  constexpr int kVectors = lane_vectors(kRows), kStride = 4 * kPageTokens;
  const int channels = run.format.scale_block, width = run.width;
  const Query* const queries = block.queries;
  for (int page = 0; page < run.pages; page++) {
    Floats scores[kRows][kPageVectors] = {};
    const uint8_t* const codes = run.codes[page];
    Ahead ahead = run.ahead[page];
    for (int channel = 0, index = 0; channel < width; channel += channels, index++) {
      PageFloats scales;
      load_block_scales(run, page, index, scales);
      for (int first = 0; first < kPageVectors; first += kVectors) {
        LaneDots<Query, 4, Weights::kWords, kRows, kVectors, true> dots;
        KVPACK_UNROLL
        for (int i = 0; i < kRows * kVectors; i++)
          dots.sums[i / kVectors][i % kVectors] = splat_bits(queries[i / kVectors].block_offsets[index]);
        dots.add(codes + channel / 8 * kStride + 4 * kLanes * first, kStride, queries->rounded[kHigh].slots + channel,
                 channels / 4, ahead);
        KVPACK_UNROLL
        for (int i = 0; i < kRows * kVectors; i++) {
          const int r = i / kVectors, v = first + i % kVectors;
          scores[r][v] = fma(to_floats(dots.sums[r][i % kVectors]), scales[v], scores[r][v]);
        }
      }
    }
    for (int r = 0; r < kRows; r++) {
      const float unit = queries[r].rounded[kHigh].step * run.static_scale / 2;
      for (int v = 0; v < kPageVectors; v++) store(block.rows_of(page)[r].scores + v * kLanes, scores[r][v] * unit);
    }
  }
}

// Each block of channels has its own weights, the probabilities times its scales, but all share one step.
struct Fp4Weights {
  alignas(64) uint32_t slots[kPageTokens / 4];
};

// `run` is one page, and `scales` has those of each of its blocks of channels.
template <Digit kDigit, int kRows>
KVPACK_STAGE void sum_fp4_digit(const IntegerRun& run, const PageFloats* scales, const Block block) {
  constexpr Weights kWeights = Weights::kUnsignedBytes;
  using Dots = LaneDots<Fp4Weights, 4, kWeights, kRows, 16 / kLanes, true>;
  const int channels = run.format.scale_block, width = run.width, blocks = width / channels;
  const PageRow* const rows = block.rows_of(0);
  float units[kRows];
  const float* dithers[kRows];
  PageFloats shares[kRows];  // the probabilities, in steps
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    units[r] = rows[r].step * run.static_scale / 2, dithers[r] = kDither.of(run.first_page, kDigit, rows[r]);
    for (int i = 0; i < kPageVectors; i++)
      shares[r][i] = load<Floats>(rows[r].scores + i * kLanes) * rows[r].inverse_step;
  }
  Fp4Weights weights[kMaxWidth / 16][kRows];
  Four offsets[kMaxWidth / 16];
  for (int index = 0; index < blocks; index++) {
    Uints sums[kRows];
    KVPACK_UNROLL
    for (int r = 0; r < kRows; r++) {
      sums[r] = round_probabilities<kWeights, kDigit>([&](int i) { return shares[r][i]; },
                                                      [&](int i) { return scales[index][i]; }, dithers[r],
                                                      weights[index][r].slots);
    }
    offsets[index] = float{kE2M1Zero} * first_four(to_floats(reduce_rows(sums, Add{}))) - Dots::kMissing;
  }
  Ahead ahead = run.ahead[0];
  for (int channel = 0; channel < width; channel += 16) {
    const int index = channel >> __builtin_ctz(channels);
    Dots dots;
    dots.add(run.codes[0] + 4 * channel, 4 * width, weights[index][0].slots, kPageTokens / 4, ahead);
    KVPACK_UNROLL
    for (int i = 0; i < kRows * 16 / kLanes; i++) {
      const int r = i % kRows, v = i / kRows;
      float* sum = block.queries[r].sum + channel + v * kLanes;
      store(sum, fma(to_floats(dots.sums[r][v]) - offsets[index][r], splat(units[r]), load<Floats>(sum)));
    }
  }
}

// Of one page.
struct Fp4Scales {
  PageFloats by_block[kMaxWidth / 16], largest, mean;

  KVPACK_STAGE explicit Fp4Scales(const IntegerRun& run) {
    const int blocks = run.width / run.format.scale_block;
    const Floats share = splat(1.f / blocks);
    PageFloats most = {}, average = {};
    for (int index = 0; index < blocks; index++) {
      PageFloats scales;
      load_block_scales(run, 0, index, scales);
      run.hide_outside_range(scales);
      KVPACK_UNROLL
      for (int v = 0; v < kPageVectors; v++) {
        by_block[index][v] = scales[v];
        most[v] = Floats(max(Uints(most[v]), Uints(scales[v]))), average[v] = fma(scales[v], share, average[v]);
      }
    }
    for (int v = 0; v < kPageVectors; v++) largest[v] = most[v], mean[v] = average[v];
  }
};

inline void sum_fp4_low_digit(const IntegerRun& page, const Block& row) {
  sum_fp4_digit<kLow, 1>(page, Fp4Scales(page).by_block, row);
}

template <int kRows>
KVPACK_STAGE void sum_fp4(const IntegerRun& run, const Block block) {
  for (int index = 0; index < run.pages; index++) {
    const IntegerRun page = run.only(index);
    const Block rows = block.from(index, 0);
    const Fp4Scales scales(page);
    choose_steps<Weights::kUnsignedBytes, kRows>(rows.queries, rows.rows_of(0), scales.largest, scales.mean,
                                                 peak_per_lane_sum(2 * kE2M1Zero));
    bool low_digits = false;
    for (int r = 0; r < kRows; r++) low_digits |= assign_low_digits(rows.from(0, r), 1);
    sum_fp4_digit<kHigh, kRows>(page, scales.by_block, rows);
    if (low_digits) for_each_low_digit(page, rows, kRows, sum_fp4_low_digit);
  }
}

}  // namespace kvpack::KVPACK_ISA
