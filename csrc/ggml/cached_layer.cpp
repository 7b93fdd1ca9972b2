#include "ggml/cached_layer.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "require.h"

namespace kvpack::ggml {
namespace {

template <class Number>
void deinterleave(const Number* from, int width, Number* to) {
  for (int c = 0; c < width / 2; c++) to[c] = from[2 * c], to[c + width / 2] = from[2 * c + 1];
}

// Without a list of rows, a mask's columns are the cells in order.
const int32_t* all_cells(int count) {
  thread_local std::vector<int32_t> cells;
  if (cells.size() < size_t(count)) cells.resize(count), std::iota(cells.begin(), cells.end(), 0);
  return cells.data();
}

bool is_whole(const Arrival& arrival) {
  return !arrival.rows.sides[kKeys].empty() && !arrival.rows.sides[kValues].empty();
}

void run_on_cpu(ggml_tensor* op, ggml_backend_t cpu) {
  ggml_context* const context = ggml_init({ggml_graph_overhead_custom(1, false), nullptr, true});
  ggml_cgraph* const graph = ggml_new_graph_custom(context, 1, false);
  ggml_graph_add_node(graph, op);
  const ggml_status status = ggml_backend_graph_compute(cpu, graph);
  ggml_free(context);
  require(status == GGML_STATUS_SUCCESS, "The CPU backend failed.");
}

Tensor floats_of(const ggml_tensor* tensor, int head_axis, int token_axis) {
  const int64_t* const size = tensor->ne;
  const auto stride = [&](int axis) { return int64_t(tensor->nb[axis]); };
  return {static_cast<uint8_t*>(tensor->data),
          Dtype::kFloat32,
          size[3],
          size[head_axis],
          size[token_axis],
          size[0],
          stride(3),
          stride(head_axis),
          stride(token_axis)};
}

}  // namespace

CachedLayer::CachedLayer(const Kernels& kernels, int index, ggml_tensor* keys, const LayerFormat& format)
    : index(index), tensors{keys, nullptr}, kernels_(kernels), format_(format) {}

bool CachedLayer::takes(const ggml_tensor* op) {
  if (!why_not_.empty()) return false;
  if (const std::string why = why_not_taken(op); !why.empty()) leave_to_llama(why);
  return why_not_.empty();
}

std::string CachedLayer::why_not_taken(const ggml_tensor* op) {
  for (const ggml_tensor* tensor : tensors) {
    if (tensor && tensor->type != GGML_TYPE_F16) return "--cache-type-k or --cache-type-v is not f16";
  }
  const ggml_tensor* const target = root_of(op);
  if (op->op == GGML_OP_FLASH_ATTN_EXT) return learn_attention(op);
  if (op->op == GGML_OP_ROPE && target == tensors[kKeys] && layer_) return "";
  if (op->op == GGML_OP_SET_ROWS && (target == tensors[kKeys] || target == tensors[kValues])) {
    if (op->ne[0] != target->ne[0]) return "flash attention is off";
    const ggml_tensor *rows = op->src[0], *cells = op->src[1];
    if (rows->type == GGML_TYPE_F32 && ggml_is_matrix(rows) && cells->type == GGML_TYPE_I64 && !op->view_offs) {
      if (target == tensors[kKeys] && !layer_) interleaved_ = tensors[kValues] && has_interleaved_rotary(rows);
      return "";
    }
  }
  if (op->op == GGML_OP_MUL_MAT) return "its attention is not flash attention";
  return std::string("the operation ") + ggml_op_name(op->op) + " reads or writes it";
}

std::string CachedLayer::learn_attention(const ggml_tensor* op) {
  const ggml_tensor *q = op->src[kQuery], *k = op->src[kKeySource], *v = op->src[kValueSource],
                    *mask = op->src[kMaskSource];
  const bool latent = !tensors[kValues];
  if (parameters_of(op).alibi_slope != 0) return "its attention has ALiBi";
  if (!mask || root_of(mask)->op != GGML_OP_NONE) return "its attention is sparse, or has a bias";
  const bool plain =
      root_of(k) == tensors[kKeys] && root_of(v) == tensors[latent ? kKeys : kValues] &&
      k->ne[0] * k->ne[2] == tensors[kKeys]->ne[0] && k->nb[1] == tensors[kKeys]->nb[1] &&
      k->view_offs % k->nb[1] == 0 && v->nb[1] == root_of(v)->nb[1] &&
      (latent ? k->ne[2] == 1 && v->view_offs == k->view_offs : v->ne[0] * v->ne[2] == root_of(v)->ne[0]) &&
      q->type == GGML_TYPE_F32 && q->nb[0] == sizeof(float) && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 &&
      mask->ne[3] == q->ne[3] && !op->src[kSources];
  if (!plain) return "its attention has a form that kvpack does not know";
  const int key_width = int(k->ne[0]), value_width = int(v->ne[0]);
  const Geometry geometry{
      int(k->ne[2]), {latent ? value_width : key_width, latent ? key_width - value_width : value_width}, latent};
  if (layer_) return layer_->geometry.heads == geometry.heads ? "" : "it is read in two shapes";
  try {
    layer_ = std::make_unique<Layer>(kernels_, geometry, format_, cell_count());
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

void CachedLayer::leave_to_llama(const std::string& why) {
  settle(1);
  for (int cell = 0; layer_ && cell < cell_count(); cell++) {
    for (const Side side : kSides) {
      if (tensors[side] && layer_->place_of(cell).chain) unpack(side, cell, 1, own_row(side, cell));
    }
  }
  layer_.reset(), why_not_ = why;
}

void CachedLayer::clear() {
  arrival_ = {};
  if (layer_) layer_->clear();
}

void CachedLayer::run(ggml_tensor* op, int threads, ggml_backend_t cpu) {
  if (!layer_ && why_not_.empty()) why_not_ = "no attention reads it";
  if (!layer_) return run_on_cpu(op, cpu);  // it was still ours when the graph was planned
  if (op->op == GGML_OP_SET_ROWS) return receive(op, threads);
  if (op->op == GGML_OP_FLASH_ATTN_EXT) return attend(op, threads);
  settle(threads);
  shift(op, cpu);
}

// `row` is one token of a cache tensor.
void CachedLayer::take_row(Side side, const Half* row, size_t token, Rows& rows) const {
  const Geometry& shape = layer_->geometry;
  Half* const to = &rows.sides[side][token * shape.row(side)];
  if (side == kKeys && interleaved_) {
    const int width = shape.widths[kKeys];
    for (int at = 0; at < shape.row(kKeys); at += width) deinterleave(row + at, width, to + at);
  } else {
    std::copy_n(row, shape.row(side), to);
  }
  if (shape.latent)
    std::copy_n(row + shape.row(kKeys), shape.row(kValues), &rows.sides[kValues][token * shape.row(kValues)]);
}

void CachedLayer::receive(const ggml_tensor* op, int threads) {
  const Side side = root_of(op) == tensors[kKeys] ? kKeys : kValues;
  if (!arrival_.rows.sides[side].empty()) settle(threads);
  const ggml_tensor* const source = op->src[0];
  const int64_t *const cells = static_cast<const int64_t*>(op->src[1]->data), tokens = source->ne[1];
  arrival_.cells.assign(cells, cells + tokens);
  for (const int32_t cell : arrival_.cells) require_within("A cell", cell, 0, cell_count() - 1);
  for (const Side filled : kSides) {
    if (filled == side || !tensors[kValues]) arrival_.rows.sides[filled].resize(tokens * layer_->geometry.row(filled));
  }
  std::vector<Half> row(source->ne[0]);
  for (int64_t token = 0; token < tokens; token++) {
    const void* const from = static_cast<const char*>(source->data) + token * source->nb[1];
    ggml_fp32_to_fp16_row(static_cast<const float*>(from), row.data(), row.size());
    take_row(side, row.data(), token, arrival_.rows);
  }
}

void CachedLayer::settle(int threads) {
  const Arrival arrival = std::exchange(arrival_, {});
  // Half of a write is what an aborted pass leaves, and llama.cpp forgets those cells.
  if (layer_ && is_whole(arrival)) store_unseen(*layer_, arrival, threads);
}

void CachedLayer::attend(ggml_tensor* op, int threads) {
  const ggml_tensor *k = op->src[kKeySource], *mask = op->src[kMaskSource], *rows = op->src[kRowList];
  const AttentionParameters parameters = parameters_of(op);
  Attention attention{floats_of(op->src[kQuery], 2, 1), floats_of(op, 1, 2), {}, {}};
  Tensor& q = attention.q;
  attention.options.scale = parameters.scale, attention.options.softcap = parameters.softcap;
  if (op->src[kSinks]) attention.options.sinks = static_cast<const float*>(op->src[kSinks]->data);
  attention.mask = {static_cast<const uint8_t*>(mask->data),
                    mask->nb[1],
                    mask->nb[3],
                    int(mask->ne[0]),
                    int(q.tokens),
                    int(q.batch),
                    rows ? static_cast<const int32_t*>(rows->data) : all_cells(cell_count()) + k->view_offs / k->nb[1],
                    rows           ? rows->nb[1] / sizeof(int32_t)
                    : k->ne[3] > 1 ? k->nb[3] / k->nb[1]
                                   : 0};

  const std::unique_ptr<float[]> reordered(new float[interleaved_ ? ggml_nelements(op->src[kQuery]) : 0]);
  if (interleaved_) {
    float* to = reordered.get();
    for (int64_t token = 0; token < q.batch * q.tokens; token++) {
      const uint8_t* const from = q.data + token / q.tokens * q.batch_stride + token % q.tokens * q.token_stride;
      for (int head = 0; head < q.heads; head++, to += q.width) {
        deinterleave(reinterpret_cast<const float*>(from + head * q.head_stride), int(q.width), to);
      }
    }
    q.data = reinterpret_cast<uint8_t*>(reordered.get());
    q.head_stride = q.width * sizeof(float), q.token_stride = q.heads * q.head_stride,
    q.batch_stride = q.tokens * q.token_stride;
  }

  // A last layer may attend only for the tokens whose logits are wanted.
  if (!is_whole(arrival_) || int64_t(arrival_.cells.size()) != q.batch * q.tokens) settle(threads);
  run_step(*layer_, std::exchange(arrival_, {}), attention, threads);
}

// llama.cpp moves tokens by rotating their keys in place.
void CachedLayer::shift(ggml_tensor* op, ggml_backend_t cpu) {
  for (int cell = 0; cell < cell_count(); cell++) {
    if (layer_->place_of(cell).chain) unpack(kKeys, cell, 1, own_row(kKeys, cell));
  }
  run_on_cpu(op, cpu);
  const int32_t* const moves = static_cast<const int32_t*>(op->src[1]->data);
  Rows row;
  for (const Side side : kSides) row.sides[side].resize(layer_->geometry.row(side));
  const Side side = layer_->geometry.latent ? kValues : kKeys;
  layer_->rewrite(
      side, [&](int cell) { return moves[cell] != 0; },
      [&](int cell, Half* to) {
        take_row(kKeys, own_row(kKeys, cell), 0, row);
        std::copy(row.sides[side].begin(), row.sides[side].end(), to);
      });
  discard_own_memory();
}

void CachedLayer::unpack(Side side, int first_cell, int count, Half* rows) const {
  const Geometry& shape = layer_->geometry;
  const int size = int(tensors[side]->ne[0]), width = shape.widths[side];
  std::vector<float> row(size), reordered(size);
  for (int cell = first_cell; cell < first_cell + count; cell++, rows += size) {
    const Place place = layer_->place_of(cell);
    if (!place.chain) {
      std::fill_n(rows, size, 0);
      continue;
    }
    layer_->read_row(side, place, row.data());
    if (shape.latent) layer_->read_row(kValues, place, &row[width]);
    const bool reorders = side == kKeys && interleaved_;
    for (int at = 0; reorders && at < size; at += width) {
      for (int c = 0; c < width / 2; c++)
        reordered[at + 2 * c] = row[at + c], reordered[at + 2 * c + 1] = row[at + c + width / 2];
    }
    ggml_fp32_to_fp16_row((reorders ? reordered : row).data(), rows, size);
  }
}

void CachedLayer::pack(const std::vector<int32_t>& cells, int threads) {
  Arrival arrival{cells, {}};
  for (const Side side : kSides) arrival.rows.sides[side].resize(cells.size() * layer_->geometry.row(side));
  for (const Side side : kSides) {
    for (size_t token = 0; tensors[side] && token < cells.size(); token++) {
      take_row(side, own_row(side, cells[token]), token, arrival.rows);
    }
  }
  discard_own_memory();
  store_unseen(*layer_, arrival, threads);
}

Half* CachedLayer::own_row(Side side, int cell) const {
  return static_cast<Half*>(tensors[side]->data) + cell * tensors[side]->ne[0];
}

void CachedLayer::discard_own_memory() const {
  for (const ggml_tensor* tensor : tensors) {
    if (tensor) LazyMemory::discard(tensor->data, ggml_nbytes(tensor));
  }
}

}  // namespace kvpack::ggml
