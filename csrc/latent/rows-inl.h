// Query rows, with one row in each lane of a vector. Nothing is then summed across lanes, and a page's numbers are only
// ever broadcast, so the same page serves as keys and as values.
#pragma once

#include "kernels/math-inl.h"

namespace kvpack::KVPACK_ISA::latent {

// A group is the rows that share each broadcast.
constexpr int kGroupRows = 16, kGroupVectors = kGroupRows / kLanes;

// What a row's numbers are when they multiply a page's.
enum class Operand { kFloats, kSignedBytes, kUnsignedBytes, kWords };

// Four numbers make a quad: one vector of bytes, or two of 16-bit pairs, (0, 2) and (1, 3).
template <int kCount>
struct Rounded {
  Floats step;
  Uints start;  // what the dot products begin at, since the code that stands for zero is not 0
  Uints quads[kCount / 2];
};

struct Rows {
  Floats top, total;           // total is the sum of 2^(score - top), and top is near the largest score so far
  Ints first, last;            // the positions that each row sees
  Floats scores[kPageTokens];  // of the present block, in bits; then their weights
  Floats mean_score, rest[kPageTokens];  // of a page's mean, and of that with each token's rotary part
  Rounded<kPageTokens> weights;
  Rounded<kMaxWidth> bytes[2], words[2];        // the query's latent and rotary parts, in the basis of their codes
  Floats coded_sum[kMaxWidth], sum[kMaxWidth];  // in the basis of the codes, and in the model's
  Floats query[2 * kMaxWidth];                  // times the attention scale and log2(e)
};

// `twice_zero` is twice the code that stands for zero.
template <Operand kOperand, int kCount>
inline void round_numbers(const Floats* numbers, int count, int twice_zero, Rounded<kCount>& out) {
  // 14 bits are as many as a sum over 512 codes of 8 bits can take.
  constexpr float kLargest = kOperand == Operand::kWords ? 16383 : kOperand == Operand::kSignedBytes ? 127 : 255;
  Uints peak = {}, sum = {};
  for (int i = 0; i < count; i++) peak = max_magnitude(peak, numbers[i]);
  out.step = Floats(peak) * (1 / kLargest);
  const Floats inverse = 1 / at_least(1e-36f, out.step);
  for (int quad = 0; quad < count / 4; quad++) {
    Uints n[4];
    KVPACK_UNROLL
    for (int i = 0; i < 4; i++) sum += n[i] = Uints(fma(numbers[4 * quad + i], inverse, splat(kRounder)));
    if constexpr (kOperand == Operand::kWords) {
      out.quads[2 * quad] = (n[0] & 0xFFFF) | n[2] << 16, out.quads[2 * quad + 1] = (n[1] & 0xFFFF) | n[3] << 16;
    } else {
      out.quads[quad] = (n[0] & 0xFF) | (n[1] & 0xFF) << 8 | (n[2] & 0xFF) << 16 | n[3] << 24;
    }
  }
  out.start = Uints(Ints((count * kRounderBits - sum) * twice_zero) >> 1);
}

// Up to 64 tokens that enter the softmax together.
struct Block {
  int count;
  bool masked;  // some row does not see some token
  float softcap;
  int positions[kPageTokens];  // negative for a token that no row sees

  // Caps and masks the scores of some tokens.
  KVPACK_INLINE void finish_scores(Rows& rows, Range tokens) const {
    if (!masked && softcap == 0) return;
    for (int t = tokens.first; t < tokens.last; t++) {
      const Floats scores = softcap == 0 ? rows.scores[t] : softcap * tanh(rows.scores[t] * (1 / softcap));
      rows.scores[t] = (rows.first <= positions[t]) & (rows.last > positions[t]) ? scores : splat(-kInfinity);
    }
  }

  KVPACK_INLINE Floats peak(const Rows& rows) const {
    Floats even = splat(-kInfinity), odd = even;
    for (int t = 0; t < count; t += 2)
      even = max(rows.scores[t], even), odd = max(rows.scores[min(t + 1, count - 1)], odd);
    return max(even, odd);
  }
};

constexpr float kLowestScore = -3e38f;
// How far, in bits, scores may exceed `top` before the sums are rescaled.
constexpr float kHeadroomBits = 8;

// Turns a block's scores into weights, and returns their sum.
template <bool kPrecise>
inline Floats weigh(const Block& block, Rows& rows, int output_width) {
  const Floats peak = block.peak(rows);
  if (max_lanes(peak - rows.top)[0] > kHeadroomBits) {
    const Floats top = max(peak, rows.top), decay = exp2(rows.top - top);
    for (int c = 0; c < output_width; c++) rows.sum[c] *= decay, rows.coded_sum[c] *= decay;
    rows.total *= decay, rows.top = top;
  }
  const Floats top = rows.top;
  Floats total = {};
  for (int t = 0; t < block.count; t++) total += rows.scores[t] = exp2<kPrecise>(rows.scores[t] - top);
  rows.total += total;
  return total;
}

}  // namespace kvpack::KVPACK_ISA::latent
