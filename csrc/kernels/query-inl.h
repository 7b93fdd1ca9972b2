// The state of one query row while it passes over the pages.
#pragma once

#include "kernels/math-inl.h"

namespace kvpack::KVPACK_ISA {

// Rows that share each load of a page.
constexpr int kBlockRows = 4;
// Pages that go through each stage together. A stage ends in a long chain of dependent operations, such as a maximum
// across lanes and a division, which the next page's work then hides.
constexpr int kRunPages = 4;

// A byte is mostly enough for a weight. Where it is not, a second pass over the page adds what the byte left out.
enum Digit { kHigh, kLow };

// As the weights of integer dot products: see weights-inl.h.
struct RoundedQuery {
  float step, sum;
  alignas(64) uint32_t slots[kMaxWidth];
};

struct Query {
  Floats total;        // its lanes add up to the sum of 2^(score - top)
  Floats signal;       // its lanes add up to the sum of the values' squared weights
  Floats zero_point;   // its lanes add up to what codes that stand for zero would have added to each channel
  float known_signal;  // that sum when it was last taken
  float noise;         // what rounding those weights has cost, as the signal that it needs
  float top;           // near the largest score so far
  float alarm;         // a page with no score above this is light, and leaves `top` alone
  Range visible;
  alignas(64) float plain[kMaxWidth];  // times the attention scale and log2(e)
  RoundedQuery rounded[2];             // by Digit, in the basis of the key codes
  alignas(64) float sum[kMaxWidth];    // of the values that are stored in the model's basis
  alignas(64) float rotated_sum[kMaxWidth];
  int32_t block_offsets[kMaxWidth / 16];  // cancels what the weights of each FP4 block give with a key of zeros
};

// One row's attention to one page.
struct PageRow {
  alignas(64) float scores[kPageTokens];    // in bits; then their probabilities
  alignas(64) uint32_t slots[kPageTokens];  // one digit of the values' weights
  float step, inverse_step;                 // of those weights
  float noise;                              // what they would cost without a low digit
  float mean_score;                         // of the page's mean key
  bool has_low_digit;
};

// Up to kBlockRows consecutive rows, and their attention to the pages of a run.
struct Block {
  Query* queries;
  PageRow* page_rows;  // [kRunPages][kBlockRows]

  PageRow* rows_of(int page) const { return page_rows + page * kBlockRows; }
  Block from(int page, int row) const { return {queries + row, rows_of(page) + row}; }
};

// Consecutive pages of one head's keys or values.
struct Run {
  int first_page, pages;
  Range range;  // the tokens that count in each, which are all 64 if there are several pages
};

}  // namespace kvpack::KVPACK_ISA
