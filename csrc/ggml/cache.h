// The layers in one ggml buffer, which are one of llama.cpp's caches, and llama.cpp's access to their bytes.
#pragma once

#include <cstdio>
#include <deque>

#include "ggml/cached_layer.h"
#include "ggml/snapshot.h"

namespace kvpack::ggml {

// To stderr, because llama.cpp hides a backend's log at its usual verbosity.
template <class... Values>
void say(const char* format, Values... values) {
  std::fprintf(stderr, ("kvpack: " + std::string(format) + "\n").c_str(), values...);
}

// The driver makes many caches, whose formats it knows.
inline bool announces_packing = true;

class Cache {
 public:
  // Adopts the tensor if its name is that of a layer's keys or values.
  void notice(ggml_tensor* tensor, const Kernels& kernels);
  // For a tensor in one of our buffers: null unless it is a layer's, or a view of one.
  static CachedLayer* layer_of(const ggml_tensor* tensor) { return static_cast<CachedLayer*>(root_of(tensor)->extra); }
  // Says which layers are packed and why the others are not, once that is known and whenever it changes.
  void report();
  void clear();

  // These return false where the tensor's own memory is what counts. `offset` is from the start of the view.
  bool get(const ggml_tensor* tensor, void* data, size_t offset, size_t size);
  bool set(const ggml_tensor* tensor, const void* data, size_t offset, size_t size, int threads);
  bool erase(const ggml_tensor* tensor, size_t offset, size_t size);

 private:
  struct Access {
    CachedLayer* layer;
    Side side;
    int first_cell, count;
  };

  // A sequence's state on its way out or in. See cache.cpp.
  struct Transfer {
    std::vector<int32_t> cells;
    bool has_all_cells = false;
    Bytes snapshot;
    size_t at = 0;  // in the snapshot
    size_t rows_of_last_tensor = 0;
  };

  Access access_to(const ggml_tensor* tensor, size_t offset, size_t size);
  std::vector<const ggml_tensor*> packed_tensors() const;
  bool begins_snapshot(Transfer& transfer, const Access& access);
  bool is_complete(Transfer& transfer, const Access& access);
  size_t snapshot_room(size_t cells) const;
  Bytes take_snapshot(const std::vector<int32_t>& cells);
  void restore(const Transfer& transfer, int threads);
  static void copy_cells(Layer& layer, int from, int to, int count);

  std::deque<CachedLayer> layers_;
  Transfer saving_, loading_;
  int reported_ = kNone;  // the number of packed layers
};

}  // namespace kvpack::ggml
