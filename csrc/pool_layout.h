// From what a method says about itself to the format and the place of each head's page.
#pragma once

#include <string>
#include <vector>

#include "call.h"

namespace kvpack {

struct MethodFacts {
  std::string family;
  std::string kernel_format;  // only tells apart the variants of a family that have the same bits
  int32_t scale_block;
  std::vector<int32_t> head_bits;
};

// The last two axes of a pool's pages: a row for each head, or one row with their pages end to end.
struct BlockShape {
  int64_t rows, row_stride, row_bytes;
};

// Throws std::invalid_argument if the kernels lack a format, or if the pages do not have this shape.
std::vector<HeadLayout> lay_out_heads(const MethodFacts& method, int width, bool keys, const BlockShape& shape);

}  // namespace kvpack
