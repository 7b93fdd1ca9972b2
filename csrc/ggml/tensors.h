// What llama.cpp's graphs say about a cache, without saying it.
#pragma once

#include <cstdio>
#include <cstring>
#include <optional>

#include "ggml.h"
#include "ggml/spec.h"

namespace kvpack::ggml {

enum AttentionSource { kQuery, kKeySource, kValueSource, kMaskSource, kSinks, kRowList, kSources };

struct AttentionParameters {
  float scale, alibi_slope, softcap;
};

inline AttentionParameters parameters_of(const ggml_tensor* attention) {
  AttentionParameters parameters;
  std::memcpy(&parameters, attention->op_params, sizeof parameters);
  return parameters;
}

// The tensor that owns the memory of a view.
inline const ggml_tensor* root_of(const ggml_tensor* tensor) { return tensor->view_src ? tensor->view_src : tensor; }

struct CacheName {
  Side side;
  int layer;
};

// Such as cache_k_l7, or cache_swa_v_l7.
inline std::optional<CacheName> cache_name_of(const ggml_tensor* tensor) {
  const char* const suffix = std::strrchr(tensor->name, '_');
  int layer;
  if (tensor->view_src || std::strncmp(tensor->name, "cache_", 6) || std::sscanf(suffix, "_l%d", &layer) != 1)
    return {};
  if (suffix[-1] != 'k' && suffix[-1] != 'v') return {};
  return CacheName{suffix[-1] == 'k' ? kKeys : kValues, layer};
}

// Whether a rotary embedding has mixed neighbouring channels, and not those half a head apart.
inline bool has_interleaved_rotary(const ggml_tensor* keys) {
  while (keys && keys->op != GGML_OP_ROPE && keys->op != GGML_OP_MUL_MAT) keys = keys->src[0];
  return keys && keys->op == GGML_OP_ROPE && keys->op_params[2] == GGML_ROPE_TYPE_NORMAL;
}

}  // namespace kvpack::ggml
