// The kernels that are compiled once per instruction set, and the choice between them.
#pragma once

#include <cstddef>

#include "call.h"

namespace kvpack {

// A tile is some query rows of one KV head. Row r is token r / group and query head r % group of that KV head.
constexpr int kTileRows = 64;

struct Tile {
  int sequence, head, first_row, rows;
};

// A partial result is, for each row, the weighted sum of values and then the largest score and the sum of weights.
static constexpr int partial_floats(int value_width) { return value_width + 2; }

struct LatentKernels;

struct Kernels {
  size_t scratch_bytes;  // for each thread, aligned to 64
  // If it `continues`, the partial result already holds that of other tokens.
  void (*attend)(const Call&, const Tile&, Range pages, float* partial, bool continues, void* scratch);
  // Merges `count` consecutive partial results into the call's output.
  void (*finish)(const Call&, const Tile&, const float* partials, int count);
  void (*observe)(const Call&, int sequence, int head, void* scratch);
  // Sets the balance if it is unset, and fills `shaping`, which is [width, width]. Its first number is 0 if unshaped.
  void (*prepare_seal)(const Call&, int sequence, int head, float* shaping, void* scratch);
  void (*encode)(const Call&, bool keys, int sequence, int head, int page, const float* shaping, void* scratch);
  // Of a page of keys in the exact rows, as `unevenness` in kvpack/codecs/statistics.py.
  float (*unevenness)(const Pool&, int slot, int head, int page, const float* balance);
  // Rounds a row to float16, and returns its largest finite magnitude.
  float (*narrow)(const float* row, int width, uint8_t* halves);
  // For benchmarks: reads `streams` equal parts of a buffer in step, and returns the XOR of all their 32-bit words.
  uint32_t (*read_memory)(const uint8_t* data, size_t part_bytes, int streams);
  const LatentKernels* latent;
};

// Null unless this build has kernels of that name and this processor can run them.
const Kernels* find_kernels(const char* name);

}  // namespace kvpack
