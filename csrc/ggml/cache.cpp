// llama.cpp saves a sequence by reading its cells from each layer's keys in turn, and then from each layer's values.
// Unpacking them, and packing them again on their return, would add error each time that a server parks a slot. So only
// the first tensor gives float16 rows, while it shows which cells are meant. The bytes of all the others are one
// stream: a header, a snapshot of each layer, and zeros. Where that does not fit, as when all rows are exact anyway,
// every tensor gives float16 rows. Such a state, like one of llama.cpp's own f16 cache, is packed when it arrives.
#include "ggml/cache.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace kvpack::ggml {
namespace {

struct Header {
  char magic[12];  // begins with a float16 NaN, so that llama.cpp's own cache cannot take it for keys
  int32_t version;
  uint64_t size;  // with this header
};
constexpr Header kHeader{"\xFF\x7Fkvpack", 1, 0};

std::vector<int32_t> cells_from(int first, int count) {
  std::vector<int32_t> cells(count);
  std::iota(cells.begin(), cells.end(), first);
  return cells;
}

}  // namespace

void Cache::notice(ggml_tensor* tensor, const Kernels& kernels) {
  const auto name = cache_name_of(tensor);
  if (!name) return;
  if (name->side == kKeys)
    layers_.emplace_back(kernels, name->layer, tensor, Spec::from_environment().of_layer(name->layer));
  if (layers_.empty() || layers_.back().index != name->layer) return;
  layers_.back().tensors[name->side] = tensor, tensor->extra = &layers_.back();
}

void Cache::report() {
  int packed = 0;
  for (const CachedLayer& layer : layers_) {
    if (!layer.packed() && layer.why_not_packed().empty()) return;
    packed += layer.packed() != nullptr;
  }
  if (std::exchange(reported_, packed) == packed) return;
  std::map<std::string, std::string> left;
  double bits = 0, values = 0;
  for (const CachedLayer& layer : layers_) {
    if (!layer.why_not_packed().empty()) left[layer.why_not_packed()] += " " + std::to_string(layer.index);
    for (const Side side : kSides) {
      if (!layer.packed()) continue;
      bits += 8.0 * layer.packed()->block_bytes(side), values += kPageTokens * layer.packed()->geometry.row(side);
    }
  }
  if (packed && announces_packing) {
    say("Layers packed: %d, at %.2f bits a value. They take memory as tokens arrive, not the f16 size that llama.cpp "
        "logs.",
        packed, bits / values);
  }
  for (const auto& [why, indices] : left) say("NOT packed, because %s: layers%s.", why.c_str(), indices.c_str());
}

void Cache::clear() {
  for (CachedLayer& layer : layers_) layer.clear();
  saving_ = loading_ = {};
}

Cache::Access Cache::access_to(const ggml_tensor* tensor, size_t offset, size_t size) {
  CachedLayer* const layer = layer_of(tensor);
  if (!layer || !layer->packed()) return {};
  const ggml_tensor* const root = root_of(tensor);
  const size_t row = root->nb[1], at = tensor->view_offs + offset;
  if (at % row || size % row) return layer->leave_to_llama("a part of a row was copied"), Access{};
  layer->settle(1);
  return {layer, root == layer->tensors[kKeys] ? kKeys : kValues, int(at / row), int(size / row)};
}

// In the order of a saved state.
std::vector<const ggml_tensor*> Cache::packed_tensors() const {
  std::vector<const ggml_tensor*> tensors;
  for (const Side side : kSides) {
    for (const CachedLayer& layer : layers_) {
      if (layer.packed() && layer.tensors[side]) tensors.push_back(layer.tensors[side]);
    }
  }
  return tensors;
}

// Gathers the cells from the first tensor, and returns whether this access is the first after those.
bool Cache::begins_snapshot(Transfer& transfer, const Access& access) {
  std::vector<int32_t>& cells = transfer.cells;
  if (access.layer->tensors[access.side] == packed_tensors().front()) {
    if (transfer.has_all_cells) transfer = {};
    for (int i = 0; i < access.count; i++) cells.push_back(access.first_cell + i);
    return false;
  }
  if (std::exchange(transfer.has_all_cells, true)) return false;
  // Any cells before this one are of a transfer that failed.
  const auto first = std::find(cells.rbegin(), cells.rend(), access.first_cell);
  cells.erase(cells.begin(), first == cells.rend() ? cells.end() : first.base() - 1);
  return !cells.empty();
}

bool Cache::is_complete(Transfer& transfer, const Access& access) {
  if (access.layer->tensors[access.side] != packed_tensors().back()) return false;
  return (transfer.rows_of_last_tensor += access.count) >= transfer.cells.size();
}

size_t Cache::snapshot_room(size_t cells) const {
  const std::vector<const ggml_tensor*> tensors = packed_tensors();
  size_t room = 0;
  for (size_t i = 1; i < tensors.size(); i++) room += cells * tensors[i]->nb[1];
  return room;
}

Bytes Cache::take_snapshot(const std::vector<int32_t>& cells) {
  const size_t room = snapshot_room(cells.size());
  Bytes bytes;
  bytes.reserve(room);  // address space, so that it is never copied
  for (const Omit omit : {Omit::kNothing, Omit::kMoment, Omit::kMomentAndOpening}) {
    bytes.resize(sizeof(Header));
    for (CachedLayer& layer : layers_) {
      layer.settle(1);
      if (layer.packed() && bytes.size() <= room) save_cells(*layer.packed(), cells, omit, bytes);
    }
    if (bytes.size() > room) continue;
    Header header = kHeader;
    header.size = bytes.size();
    std::memcpy(bytes.data(), &header, sizeof header);
    return bytes;
  }
  return {};
}

bool Cache::get(const ggml_tensor* tensor, void* data, size_t offset, size_t size) {
  const Access access = access_to(tensor, offset, size);
  if (!access.layer) return false;
  if (begins_snapshot(saving_, access)) saving_.snapshot = take_snapshot(saving_.cells);
  if (saving_.snapshot.empty()) {
    access.layer->unpack(access.side, access.first_cell, access.count, static_cast<Half*>(data));
  } else {
    const size_t count = std::min(size, saving_.snapshot.size() - saving_.at);
    std::memcpy(data, saving_.snapshot.data() + saving_.at, count);
    std::memset(static_cast<uint8_t*>(data) + count, 0, size - count);
    saving_.at += count;
  }
  if (is_complete(saving_, access)) saving_ = {};
  return true;
}

bool Cache::set(const ggml_tensor* tensor, const void* data, size_t offset, size_t size, int threads) {
  const Access access = access_to(tensor, offset, size);
  if (!access.layer) return false;
  const ggml_tensor* const root = root_of(tensor);
  // To copy a slot, llama.cpp hands over the address of its cells.
  if (const size_t from = uintptr_t(data) - uintptr_t(root->data); from < ggml_nbytes(root)) {
    if (access.side == kKeys)
      copy_cells(*access.layer->packed(), int(from / root->nb[1]), access.first_cell, access.count);
    return true;
  }
  for (int i = 0; access.side == kKeys && i < access.count; i++) access.layer->packed()->release(access.first_cell + i);

  if (begins_snapshot(loading_, access) && !std::memcmp(data, kHeader.magic, sizeof kHeader.magic)) {
    Header header;
    std::memcpy(&header, data, sizeof header);
    require_within("The saved cache's format version", header.version, 1, kHeader.version);
    require_within("The saved cache's size", header.size, sizeof header, snapshot_room(loading_.cells.size()));
    loading_.snapshot.resize(header.size);
  }
  if (loading_.snapshot.empty()) {
    std::memcpy(static_cast<uint8_t*>(tensor->data) + offset, data, size);
  } else {
    const size_t count = std::min(size, loading_.snapshot.size() - loading_.at);
    std::memcpy(loading_.snapshot.data() + loading_.at, data, count);
    loading_.at += count;
  }
  if (is_complete(loading_, access)) restore(std::exchange(loading_, {}), threads);
  return true;
}

void Cache::restore(const Transfer& transfer, int threads) {
  require(!transfer.cells.empty(), "A packed cache takes whole sequences, and not single tensors.");
  ByteReader bytes(transfer.snapshot.data(), transfer.snapshot.size());
  Header header;
  if (!transfer.snapshot.empty()) bytes.read(&header, sizeof header);
  for (CachedLayer& layer : layers_) {
    if (!layer.packed()) continue;
    if (transfer.snapshot.empty()) {
      layer.pack(transfer.cells, threads);
      continue;
    }
    layer.discard_own_memory();
    try {
      load_cells(*layer.packed(), transfer.cells, bytes);
    } catch (...) {
      for (const int32_t cell : transfer.cells) layer.packed()->release(cell);
      throw;
    }
  }
}

void Cache::copy_cells(Layer& layer, int from, int to, int count) {
  Bytes bytes;
  save_cells(layer, cells_from(from, count), Omit::kNothing, bytes);
  ByteReader reader(bytes.data(), bytes.size());
  load_cells(layer, cells_from(to, count), reader);
}

bool Cache::erase(const ggml_tensor* tensor, size_t offset, size_t size) {
  const Access access = access_to(tensor, offset, size);
  for (int i = 0; i < access.count; i++) access.layer->packed()->release(access.first_cell + i);
  loading_ = {};
  return access.layer;
}

}  // namespace kvpack::ggml
