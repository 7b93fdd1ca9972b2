// The state of one query row while it passes over the pages.
#pragma once

#include "kernels/math-inl.h"

namespace kvpack::KVPACK_ISA {

// Rows that share each load of a page.
constexpr int kBlockRows = 4;

// How a query or a page's probabilities are rounded for integer dot products.
enum class Weights { kSignedBytes, kUnsignedBytes, kWords };

// Four numbers make a quad, whose weights are in the first of its four 32-bit slots: as four bytes, or as the 16-bit
// pairs (0, 2) and (1, 3). The gaps spare a shuffle across the vector.
template <int kCount>
struct Rounded {
  alignas(64) uint32_t slots[kCount];
  float step, sum;
};

struct Query {
  alignas(64) float scores[kPageTokens];  // of the present page, in bits; then their probabilities
  Rounded<kPageTokens> probabilities;
  alignas(64) float plain[kMaxWidth];  // times the attention scale and log2(e)
  Rounded<kMaxWidth> coarse, fine;     // in the basis of the key codes
  alignas(64) float sum[kMaxWidth];    // of the values that are stored in the model's basis
  alignas(64) float rotated_sum[kMaxWidth];
  float block_offsets[kMaxWidth / 16];  // what the fine weights of each FP4 block give with a key of zeros
  Floats total;                         // its lanes add up to the sum of 2^(score - top)
  float top;                            // near the largest score so far
  float alarm;                          // a page with no score above this is light, and leaves `top` alone
  Range visible;
};

struct PackBytes {
  static constexpr int source(int i) { return i / 16 * 16 + i % 4 * 4; }
};

struct PackWords {
  static constexpr int source(int i) { return i / 16 * 16 + i % 2 + (i & 2) * 4 + (i & 4); }
};

// 14 bits are as many as a sum over 512 codes of 8 bits can take.
constexpr float largest_weight(Weights weights) {
  return weights == Weights::kWords ? 16383 : weights == Weights::kSignedBytes ? 127 : 255;
}

// What one unit of weight is worth. `peak` has the largest magnitude among its lanes. If that is NaN, so is the step.
template <Weights kWeights>
KVPACK_INLINE Floats step_for(Uints peak) {
  return Floats(max_lanes(peak)) * (1 / largest_weight(kWeights));
}

// With kNarrowSums, a run of this many byte weights is summed in the two 16-bit halves of a lane. The step is raised,
// in the rare case that it has to be, until no codes could overflow them.
constexpr int kRunWeights = 128;

// The least step, for each unit that the magnitudes in one half of a run of `count` weights add up to.
constexpr float step_per_sum(int count, int largest_code, int largest_sum) {
  return largest_code / (largest_sum - count / 2.f * largest_code);  // rounding adds less than 1 to each weight
}

// Weights 0 and 1 of each quad meet in one half, and weights 2 and 3 in the other.
KVPACK_INLINE Floats sum_halves(Floats x) {
  static_assert(!kNarrowSums || kLanes <= 8);
  if constexpr (kLanes > 4) x += shuffle<Swap<4 % kLanes>>(x, x);
  return x + shuffle<Swap<1>>(x, x);
}

inline Floats step_for_query_bytes(const float* numbers, int width, int largest_code, Uints peak) {
  Uints step = Uints(step_for<Weights::kSignedBytes>(peak));
  for (int first = 0; kNarrowSums && first < width; first += kRunWeights) {
    Floats above = {}, below = {};
    for (int c = first; c < min(first + kRunWeights, width); c += kLanes) {
      above += max(load<Floats>(numbers + c), Floats{}), below += max(-load<Floats>(numbers + c), Floats{});
    }
    const Floats sums = max(sum_halves(above), sum_halves(below));
    step = max(step, max_lanes(Uints(sums * step_per_sum(kRunWeights, largest_code, INT16_MAX))));
  }
  return Floats(step);
}

KVPACK_INLINE Floats inverse_of(Floats step) { return 1 / at_least(1e-36f, step); }

// Rounds numbers[i] * factor(i) into slots, and returns the sum of the weights.
template <Weights kWeights, class Factor>
KVPACK_INLINE float round_weights(const float* numbers, int count, const Factor& factor, uint32_t* slots) {
  using Packing = std::conditional_t<kWeights == Weights::kWords, PackWords, PackBytes>;
  Uints sum = {};
  for (int i = 0; i < count; i += kLanes) {
    const Uints rounded = Uints(fma(load<Floats>(numbers + i), factor(i), splat(kRounder)));
    sum += rounded;
    store(slots + i, shuffle<Packing>(Bytes(rounded), Bytes(rounded)));
  }
  return int32_t(sum_lanes(sum)[0] - count * kRounderBits);
}

template <Weights kWeights, int kCount>
KVPACK_INLINE void round_weights(const float* numbers, int count, Floats step, Rounded<kCount>& out) {
  const Floats inverse = inverse_of(step);
  out.step = step[0];
  out.sum = round_weights<kWeights>(numbers, count, [&](int) { return inverse; }, out.slots);
}

}  // namespace kvpack::KVPACK_ISA
