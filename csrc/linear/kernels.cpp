// Compiled once per instruction set, into the namespace KVPACK_ISA and over the header KVPACK_VECTOR_HEADER.
//
// With few rows, a product costs what it costs to read the weights. They are widened in registers, and each tile of
// them meets all the rows before the next is read.
#include "kernels/math-inl.h"
#include "linear/product.h"

namespace kvpack::KVPACK_ISA {
namespace {

// A tile's columns lie far apart, so that memory is read as this many long streams.
constexpr int kStreams = 4;
constexpr int kMostRows = kAccumulators / kStreams;
constexpr int kLineWeights = 32;
constexpr int kLookAheadBytes = 2048;

template <bool kBFloat16>
KVPACK_INLINE Floats widen(const uint16_t* weights) {
  return kBFloat16 ? Floats(load_high_words(weights)) : load_halves(weights);
}

template <bool kBFloat16, int kRows>
KVPACK_STAGE void multiply_tile(const Product& product, int64_t first_row, const int64_t (&columns)[kStreams]) {
  const int64_t depth = product.depth;
  const float* const x = product.x + first_row * depth;
  const uint16_t* weights[kStreams];
  for (int s = 0; s < kStreams; s++) weights[s] = product.weights + columns[s] * depth;

  Floats sums[kRows][kStreams] = {};
  int64_t at = 0;
  for (; at + kLineWeights <= depth; at += kLineWeights) {
    KVPACK_UNROLL
    for (int s = 0; s < kStreams; s++) prefetch(uintptr_t(weights[s] + at) + kLookAheadBytes);
    KVPACK_UNROLL
    for (int lane = 0; lane < kLineWeights; lane += kLanes) {
      Floats inputs[kRows];
      KVPACK_UNROLL
      for (int r = 0; r < kRows; r++) inputs[r] = load<Floats>(x + r * depth + at + lane);
      KVPACK_UNROLL
      for (int s = 0; s < kStreams; s++) {
        const Floats wide = widen<kBFloat16>(weights[s] + at + lane);
        KVPACK_UNROLL
        for (int r = 0; r < kRows; r++) add_product(sums[r][s], inputs[r], wide);
      }
    }
  }

  float totals[kRows][kStreams];
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    KVPACK_UNROLL
    for (int s = 0; s < kStreams; s++) totals[r][s] = sum_lanes(sums[r][s])[0];
  }
  for (; at < depth; at++) {
    for (int s = 0; s < kStreams; s++) {
      const uint16_t alone[kLanes] = {weights[s][at]};
      for (int r = 0; r < kRows; r++) totals[r][s] += x[r * depth + at] * widen<kBFloat16>(alone)[0];
    }
  }
  for (int s = 0; s < kStreams; s++) {
    const float bias = product.bias ? product.bias[columns[s]] : 0;
    for (int r = 0; r < kRows; r++)
      product.out[(first_row + r) * product.out_stride + columns[s]] = totals[r][s] + bias;
  }
}

template <bool kBFloat16, int kRows = kMostRows>
KVPACK_INLINE void multiply_rows(const Product& product, int64_t row, const int64_t (&columns)[kStreams]) {
  for (; row + kRows <= product.rows; row += kRows) multiply_tile<kBFloat16, kRows>(product, row, columns);
  if constexpr (kRows > 1) multiply_rows<kBFloat16, kRows - 1>(product, row, columns);
}

template <bool kBFloat16>
void multiply(const Product& product, int64_t first, int64_t last) {
  const int64_t stream_columns = (last - first + kStreams - 1) / kStreams;
  for (int64_t i = 0; i < stream_columns; i++) {
    int64_t columns[kStreams];  // a stream that has ended repeats the last column
    for (int s = 0; s < kStreams; s++) columns[s] = min(first + s * stream_columns + i, last - 1);
    multiply_rows<kBFloat16>(product, 0, columns);
  }
}

}  // namespace

extern const LinearKernels kLinearKernels;
const LinearKernels kLinearKernels = {multiply<false>, multiply<true>};

}  // namespace kvpack::KVPACK_ISA
