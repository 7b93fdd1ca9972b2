// A kv_cache_dtype, in the grammar of kvpack/methods/spec.py: `pack4`, `pack4/pack2` or `pack3,0-1:pack5+4+3/int8`.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats.h"

namespace kvpack::ggml {

enum Side { kKeys, kValues };
constexpr Side kSides[] = {kKeys, kValues};

struct LayerFormat {
  std::string name;
  std::vector<Format> heads[2];  // by Side: one format for all heads, or one for each
};

class Spec {
 public:
  // Reads KVPACK_KV_CACHE_DTYPE. Throws std::invalid_argument.
  static Spec from_environment();

  const LayerFormat& of_layer(int index) const;

 private:
  LayerFormat default_;
  std::map<int, LayerFormat> exceptions_;
};

}  // namespace kvpack::ggml
