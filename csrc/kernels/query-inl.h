// The state of one query row while it passes over the pages.
#pragma once

#include "kernels/math-inl.h"

namespace kvpack::KVPACK_ISA {

// Rows that share each load of a page.
constexpr int kBlockRows = 4;

// A query, or a page's probabilities, as the weights of integer dot products: see weights-inl.h.
template <int kCount>
struct Rounded {
  alignas(64) uint32_t slots[kCount];
  float step, sum;
};

// A byte is mostly enough for a weight. Where it is not, a second pass over the page adds what the byte left out.
enum Digit { kHigh, kLow };

struct Query {
  alignas(64) float scores[kPageTokens];  // of the present page, in bits; then their probabilities
  Floats total;                           // its lanes add up to the sum of 2^(score - top)
  Floats signal;                          // its lanes add up to the sum of the values' squared weights
  float known_signal;                     // that sum when it was last taken
  float noise;                            // what rounding those weights has cost, as the signal that it needs
  float top;                              // near the largest score so far
  float alarm;                            // a page with no score above this is light, and leaves `top` alone
  Range visible;
  Rounded<kPageTokens> probabilities[2];  // by Digit
  alignas(64) float plain[kMaxWidth];     // times the attention scale and log2(e)
  Rounded<kMaxWidth> rounded[2];          // by Digit, in the basis of the key codes
  alignas(64) float sum[kMaxWidth];       // of the values that are stored in the model's basis
  alignas(64) float rotated_sum[kMaxWidth];
  float block_offsets[kMaxWidth / 16];  // what the weights of each FP4 block give with a key of zeros
};

}  // namespace kvpack::KVPACK_ISA
