// A layer's cache tensors, which are float16 to llama.cpp. While the layer is packed, their own memory stays untouched.
#pragma once

#include <string>

#include "ggml-backend.h"
#include "ggml/step.h"
#include "ggml/tensors.h"

namespace kvpack::ggml {

class CachedLayer {
 public:
  CachedLayer(const Kernels& kernels, int index, ggml_tensor* keys, const LayerFormat& format);

  const int index;
  ggml_tensor* tensors[2];  // by Side; a latent has only keys

  // Null until its attention has been seen, and once it has been left to llama.cpp.
  Layer* packed() const { return layer_.get(); }
  const std::string& why_not_packed() const { return why_not_; }

  // Learns from an operation on its tensors, before that runs, and returns whether the operation is ours. One that it
  // does not understand would read the tensors' own memory, so the layer is then unpacked for good.
  bool takes(const ggml_tensor* op);
  void run(ggml_tensor* op, int threads, ggml_backend_t cpu);
  void leave_to_llama(const std::string& why);
  void clear();

  // Stores rows that no attention has followed. All that looks at the cells calls this first.
  void settle(int threads);
  // [cells][row], as llama.cpp would hold them.
  void unpack(Side side, int first_cell, int count, Half* rows) const;
  // Takes cells over from the tensors' own memory.
  void pack(const std::vector<int32_t>& cells, int threads);
  void discard_own_memory() const;

 private:
  std::string why_not_taken(const ggml_tensor* op);
  std::string learn_attention(const ggml_tensor* op);
  void receive(const ggml_tensor* op, int threads);
  void attend(ggml_tensor* op, int threads);
  void shift(ggml_tensor* op, ggml_backend_t cpu);
  void take_row(Side side, const Half* row, size_t token, Rows& rows) const;
  Half* own_row(Side side, int cell) const;
  int cell_count() const { return int(ggml_nrows(tensors[kKeys])); }

  const Kernels& kernels_;
  const LayerFormat format_;
  std::unique_ptr<Layer> layer_;
  std::string why_not_;
  // Whether rotary embeddings mix neighbouring channels. The pages have them half a head apart, as the balance expects.
  bool interleaved_ = false;
  Arrival arrival_;
};

}  // namespace kvpack::ggml
