// Decodes single rows, for llama.cpp's own eyes. That is rare, so the portable kernels serve every processor.
#include "ggml.h"
#include "ggml/layer.h"
#include "latent/pages-inl.h"

namespace kvpack::ggml {

void Layer::read_row(Side side, Place place, float* row) const {
  Chain& chain = *place.chain;
  const size_t size = geometry.row(side), at = place.position * size;
  if (at < chain.opening[side].size()) return ggml_fp16_to_fp32_row(&chain.opening[side][at], row, size);
  const Span span{0, 0, chain.stored, chain.sealed, chain.sealed, 0, 0};
  const Call call = call_on(chain, span);
  for (int head = 0; head < geometry.heads; head++) {
    const Tile tile{0, head, 0, 0};
    portable::latent::PoolReader(call, side == kKeys, tile).read(place.position, row + head * geometry.widths[side]);
  }
}

}  // namespace kvpack::ggml
