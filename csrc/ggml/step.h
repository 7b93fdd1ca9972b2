// One layer's step: finds from llama.cpp's mask which chains its tokens go on from and see, and runs the kernels.
#pragma once

#include "ggml/layer.h"

namespace kvpack::ggml {

// The batch is `slices` equal parts, each with its own columns.
struct Mask {
  const uint8_t* data;  // float16 [slices][tokens][columns]: 0 where a token sees a column's cell
  size_t token_stride, slice_stride;
  int columns, tokens, slices;
  const int32_t* cells;  // of the columns
  size_t cells_stride;   // by slice, in entries
};

struct Attention {
  Tensor q, out;  // float32, with a slice in each entry of the batch
  Mask mask;
  Options options;
};

// Tokens that are yet to be stored.
struct Arrival {
  std::vector<int32_t> cells;
  Rows rows;
};

// Stores the arrival, which is empty in a layer that reads another's cache, and attends.
void run_step(Layer& layer, const Arrival& arrival, const Attention& attention, int threads);

// With no mask to go by, takes the tokens for one sequence.
void store_unseen(Layer& layer, const Arrival& arrival, int threads);

}  // namespace kvpack::ggml
