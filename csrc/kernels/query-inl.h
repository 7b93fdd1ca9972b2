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
  float top, total;  // the largest score so far, and the sum of 2^(score - top)
  Range visible;
};

struct PackBytes {
  static constexpr int source(int i) { return i / 16 * 16 + i % 4 * 4; }
};

struct PackWords {
  static constexpr int source(int i) { return i / 16 * 16 + i % 2 + (i & 2) * 4 + (i & 4); }
};

// `peak` has the largest magnitude among the numbers in its lanes. If that is NaN, so is the step.
template <Weights kWeights, int kCount>
KVPACK_INLINE void round_weights(const float* numbers, int count, Uints peak, Rounded<kCount>& out) {
  // 14 bits are as many as a sum over 512 codes of 8 bits can take.
  constexpr float kLargest = kWeights == Weights::kWords ? 16383 : kWeights == Weights::kSignedBytes ? 127 : 255;
  using Packing = std::conditional_t<kWeights == Weights::kWords, PackWords, PackBytes>;
  const Floats largest = Floats(max_lanes(peak)), inverse = kLargest / max(splat(1e-33f), largest);
  Uints sum = {};
  for (int i = 0; i < count; i += kLanes) {
    const Uints rounded = Uints(fma(load<Floats>(numbers + i), inverse, splat(kRounder)));
    sum += rounded;
    store(out.slots + i, shuffle<Packing>(Bytes(rounded), Bytes(rounded)));
  }
  out.step = largest[0] * (1 / kLargest);
  out.sum = int32_t(sum_lanes(sum)[0] - count * kRounderBits);
}

}  // namespace kvpack::KVPACK_ISA
