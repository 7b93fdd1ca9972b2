// Scoring keys and summing values that lie row by row: pages of the float formats, exact rows and the new chunk.
#pragma once

#include "kernels/floats-inl.h"
#include "kernels/query-inl.h"

namespace kvpack::KVPACK_ISA {

// Evenly spaced rows that stand for the tokens in `range` of a page.
struct FloatRows {
  int width;
  Range range;
  const uint8_t* first_row;
  int64_t stride;
  float scale;
  uintptr_t ahead;  // what is read next

  const uint8_t* row(int token) const { return first_row + (token - range.first) * stride; }
};

// Sets the scores in the rows' range, and leaves the others.
template <Dtype kDtype, int kRows>
KVPACK_STAGE void score_floats(const FloatRows& source, const Block block) {
  Query* const queries = block.queries;
  const FloatRows rows = source;  // a copy cannot change with the stores below
  constexpr int kTokens = kRows <= 2 ? 4 : kAccumulators / kBlockRows;
  const Range range = rows.range;
  const int width = rows.width;
  uintptr_t ahead = rows.ahead;
  for (int i = range.first / kLanes; i * kLanes < range.last; i++) {
    Floats products[kRows][kLanes / kTokens];
    for (int lane = 0; lane < kLanes; lane += kTokens) {
      if (i * kLanes + lane >= range.last || i * kLanes + lane + kTokens <= range.first) {
        for (int r = 0; r < kRows; r++) products[r][lane / kTokens] = Floats{};
        continue;
      }
      const uint8_t* sources[kTokens];
      KVPACK_UNROLL
      for (int t = 0; t < kTokens; t++)
        sources[t] = rows.row(max(range.first, min(i * kLanes + lane + t, range.last - 1)));
      Floats sums[kRows][kTokens] = {};
      for (int channel = 0; channel < width; channel += kStrip) {
        read_ahead<kTokens * kStrip * bits_of(kDtype) / 8>(ahead);
        Floats keys[kTokens][kStripVectors];
        KVPACK_UNROLL
        for (int t = 0; t < kTokens; t++) load_strip<kDtype>(sources[t], channel, keys[t]);
        KVPACK_UNROLL
        for (int j = 0; j < kRows * kStripVectors; j++) {
          const int r = j % kRows, v = j / kRows;
          const Floats query = load<Floats>(queries[r].plain + channel + v * kLanes);
          KVPACK_UNROLL
          for (int t = 0; t < kTokens; t++) add_product(sums[r][t], keys[t][v], query);
        }
      }
      KVPACK_UNROLL
      for (int r = 0; r < kRows; r++) products[r][lane / kTokens] = combine_each<kTokens>(sums[r], Add{});
    }
    const Ints inside = lanes_within(i, range);
    for (int r = 0; r < kRows; r++) {
      float* scores = block.page_rows[r].scores + i * kLanes;
      const Floats sums = combine_each<kLanes / kTokens, kTokens>(products[r], Add{});
      store(scores, inside ? sums * rows.scale : load<Floats>(scores));
    }
  }
}

template <Dtype kDtype, int kRows>
KVPACK_STAGE void sum_floats(const FloatRows& source, const Block block) {
  Query* const queries = block.queries;
  const FloatRows rows = source;  // a copy cannot change with the stores below
  constexpr int kFitting = kAccumulators / (kStripVectors * (kRows == 3 ? 4 : kRows)),
                kMost = kFitting < 4 ? kFitting : 4;
  const Range range = rows.range;
  uintptr_t ahead = rows.ahead;
  int channel = 0;
  const auto add_channels = [&](auto strips) __attribute__((always_inline)) {
    constexpr int kStrips = strips, kVectors = kStrips * kStripVectors;
    for (; channel + kStrips * kStrip <= rows.width; channel += kStrips * kStrip) {
      Floats sums[kRows][kVectors] = {};
      const uint8_t* row = rows.first_row;
      for (int64_t token = range.first; token < range.last; token++, row += rows.stride) {
        read_ahead<kStrips * kStrip * bits_of(kDtype) / 8>(ahead);
        Floats values[kVectors];
        KVPACK_UNROLL
        for (int s = 0; s < kStrips; s++) load_strip<kDtype>(row, channel + s * kStrip, values + s * kStripVectors);
        KVPACK_UNROLL
        for (int j = 0; j < kRows * kVectors; j++) {
          const int r = j / kVectors, v = j % kVectors;
          add_product(sums[r][v], values[v], splat(block.page_rows[r].scores[token]));
        }
      }
      KVPACK_UNROLL
      for (int j = 0; j < kRows * kVectors; j++) {
        float* sum = queries[j / kVectors].sum + channel + j % kVectors * kLanes;
        store(sum, fma(sums[j / kVectors][j % kVectors], splat(rows.scale), load<Floats>(sum)));
      }
    }
  };
  add_channels(Constant<kMost>{});
  if constexpr (kMost * kStrip > 16) add_channels(Constant<16 / kStrip>{});
}

}  // namespace kvpack::KVPACK_ISA
