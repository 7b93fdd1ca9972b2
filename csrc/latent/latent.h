// Attention in which many query rows share each token: MLA's absorbed form, selected tokens, and a long chunk.
#pragma once

#include "isa.h"

namespace kvpack {

// Positions [batch, tokens, count]. Strides are in entries.
struct Selection {
  const int32_t* positions;
  int32_t count;
  int64_t batch_stride, token_stride;
};

struct LatentCall : Call {
  // A score is the sum over both pools, and the output is a sum of keys. Otherwise the pools are keys and values.
  bool latent;
  bool sparse;  // a query sees only its selected positions
  Selection selected;
};

static inline int output_width(const LatentCall& call) { return (call.latent ? call.kv.keys : call.kv.values).width; }

struct LatentKernels {
  size_t scratch_bytes;  // for each thread, aligned to 64
  // Attends to the positions in `part` or, with a selection, to those entries of it. Writes a partial result.
  void (*attend)(const LatentCall&, const Tile&, Range part, float* partial, void* scratch);
};

// Like `run`. With a selection, the tokens that it skips are not read.
void run_latent(const Kernels& kernels, const LatentCall& call, int threads);

}  // namespace kvpack
