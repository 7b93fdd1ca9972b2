// Finds keys that have outgrown the balance of their chain, as after a prompt that opens with a run of one token.
#pragma once

#include "ggml/layer.h"

namespace kvpack::ggml {

// Looks at the last page of a chain whose length is a multiple of pages. `pending` are the keys of its positions from
// `stored` on. A chain that ends here never seals that page, and the next one sets a balance of its own.
bool keys_have_drifted(const Layer& layer, const Chain& chain, const Half* pending);

}  // namespace kvpack::ggml
