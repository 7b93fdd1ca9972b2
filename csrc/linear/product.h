// Float32 rows times the transpose of a 16-bit matrix, which is a linear layer over a checkpoint's own weights.
#pragma once

#include <cstdint>

namespace kvpack {

// out[row, column] = sum(x[row, :] * weights[column, :]) + bias[column]. All but `out` are dense.
struct Product {
  const float* x;           // [rows, depth]
  const uint16_t* weights;  // [columns, depth]
  const float* bias;        // [columns], or null
  float* out;               // [rows, columns]
  int64_t rows, depth, columns, out_stride;
};

// Computes the columns [first, last) of a product. A number is the same whichever rows and columns accompany it.
using Multiply = void (*)(const Product&, int64_t first, int64_t last);

struct LinearKernels {
  Multiply float16, bfloat16;
};

}  // namespace kvpack
