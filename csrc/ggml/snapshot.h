// Some cells of a layer as bytes, and back, with no rounding in between.
#pragma once

#include <cstring>

#include "ggml/layer.h"
#include "require.h"

namespace kvpack::ggml {

using Bytes = std::vector<uint8_t>;

// What a snapshot may leave out where room is short. Neither changes what its cells hold.
enum class Omit { kNothing, kMoment, kMomentAndOpening };

class ByteReader {
 public:
  ByteReader(const uint8_t* data, size_t size) : at_(data), left_(size) {}

  void read(void* to, size_t size) {
    require(size <= left_, "The saved cache is cut short.");
    if (size) std::memcpy(to, at_, size);
    at_ += size, left_ -= size;
  }

  int number(const char* name, int64_t least, int64_t most) {
    int32_t value;
    read(&value, sizeof value);
    require_within(name, value, least, most);
    return value;
  }

 private:
  const uint8_t* at_;
  size_t left_;
};

// Appends to `bytes`. The n-th cell that is loaded gets what the n-th that was saved had.
void save_cells(const Layer& layer, const std::vector<int32_t>& cells, Omit omit, Bytes& bytes);
// Throws std::invalid_argument if the bytes are damaged or of another format. The caller then releases the cells.
void load_cells(Layer& layer, const std::vector<int32_t>& cells, ByteReader& bytes);

}  // namespace kvpack::ggml
