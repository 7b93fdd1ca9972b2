#include "ggml/layer.h"

#include <algorithm>
#include <cstring>

#include "parallel.h"
#include "require.h"

namespace kvpack::ggml {
namespace {

// Beyond what llama.cpp's cells need, for the pages that chains leave partly empty. It costs only address space.
constexpr int kSpareBlockFactor = 2, kLeastBlocks = 64;

int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

}  // namespace

Layer::Layer(const Kernels& kernels, const Geometry& geometry, const LayerFormat& format, int cells)
    : kernels(kernels),
      geometry(geometry),
      format_name(format.name),
      unit_scales_(geometry.heads, 1),
      slots_(cells, kNone) {
  for (const Side side : kSides) {
    const std::vector<Format>& formats = format.heads[side];
    const int width = geometry.widths[side], multiple = std::max(16, formats[0].scale_block);
    if (width < multiple || width > kMaxWidth || width % multiple) {
      throw std::invalid_argument(format.name + " needs heads of a multiple of " + std::to_string(multiple) +
                                  " channels up to 512, not " + std::to_string(width));
    }
    if (formats.size() != 1 && formats.size() != size_t(geometry.heads)) {
      throw std::invalid_argument(format.name + " is not for " + std::to_string(geometry.heads) + " KV heads");
    }
    block_bytes_[side] = 0;
    for (int head = 0; head < geometry.heads; head++) {
      heads_[side].push_back({formats[head % formats.size()], int64_t(block_bytes_[side])});
      block_bytes_[side] += page_bytes(heads_[side].back().format, width, side == kKeys);
    }
    pools_[side] = LazyMemory((kSpareBlockFactor * pages_for(cells) + kLeastBlocks) * block_bytes_[side]);
  }
}

int32_t Layer::block_for(Chain& chain, int page) {
  if (chain.blocks.size() <= size_t(page)) chain.blocks.resize(page + 1, kNone);
  int32_t& block = chain.blocks[page];
  if (block != kNone) return block;
  if (free_blocks_.empty()) {
    for (const Side side : kSides) {
      LazyMemory& pool = pools_[side];
      if ((blocks_.size() + 1) * block_bytes_[side] <= pool.size()) continue;
      LazyMemory larger(2 * pool.size());
      std::memcpy(larger.data(), pool.data(), pool.size());
      pool = std::move(larger);
    }
    block = int32_t(blocks_.size());
    blocks_.emplace_back(), cells_.resize(cells_.size() + kPageTokens, kNone);
  } else {
    block = free_blocks_.back(), free_blocks_.pop_back();
    // A page is saved whole, and must not carry what another sequence left in it.
    for (const Side side : kSides) std::memset(block_of(side, block), 0, block_bytes_[side]);
  }
  blocks_[block] = {&chain, page, 0};
  return block;
}

void Layer::free_if_empty(Chain& chain, int page) {
  int32_t& block = chain.blocks[page];
  if (block != kNone && !blocks_[block].live) free_blocks_.push_back(std::exchange(block, kNone));
}

void Layer::assign(int cell, Chain& chain, int position) {
  const int32_t block = block_for(chain, position / kPageTokens), slot = block * kPageTokens + position % kPageTokens;
  require(slots_[cell] == kNone && cells_[slot] == kNone, "Two tokens were given one cell.");
  slots_[cell] = slot, cells_[slot] = cell;
  blocks_[block].live++, chain.live++;
  chain.length = std::max(chain.length, position + 1);
}

void Layer::vacate(int cell) {
  const int32_t slot = std::exchange(slots_[cell], kNone);
  Block& block = blocks_[slot / kPageTokens];
  cells_[slot] = kNone, block.live--, block.chain->live--;
  free_if_empty(*block.chain, block.page);
}

void Layer::release(int cell) {
  const auto [chain, position] = place_of(cell);
  if (!chain) return;
  vacate(cell);
  if (!chain->live) return chains_.remove_if([chain = chain](const Chain& other) { return &other == chain; });
  // Unless it has a sliding window, such a chain is what an ended request left behind.
  if (position == 0) {
    chain->moment = std::vector<float>();
    for (const Side side : kSides) chain->opening[side] = std::vector<Half>();
  }
}

void Layer::clear() {
  std::fill(slots_.begin(), slots_.end(), kNone);
  cells_.clear(), blocks_.clear(), free_blocks_.clear(), chains_.clear();
  for (LazyMemory& pool : pools_) pool.clear();
}

Chain& Layer::start_chain(int origin) {
  Chain& chain = chains_.emplace_back();
  chain.serial = serials_++, chain.origin = origin;
  for (const Side side : kSides) {
    if (!is_pack(side)) continue;
    chain.exact[side].reset(new Half[kExactRows * geometry.row(side)]);
    for (int head = 0; head < geometry.heads; head++) {
      std::fill_n(exact_row(chain, side, head, 0), kSinkTokens * geometry.widths[side], 0);
    }
  }
  if (is_pack(kKeys)) chain.balance.resize(geometry.row(kKeys));
  return chain;
}

void Layer::split_off_tail(Chain& chain, int from) {
  Chain* tail = nullptr;
  const int first_page = from / kPageTokens;
  for (int page = first_page; page < int(chain.blocks.size()); page++) {
    const int32_t block = chain.blocks[page];
    for (int token = page == first_page ? from % kPageTokens : 0; block != kNone && token < kPageTokens; token++) {
      const int32_t cell = cells_[block * kPageTokens + token];
      if (cell == kNone) continue;
      if (!tail) tail = &start_chain(chain.origin), tail->blocks.assign(chain.blocks.size(), kNone);
      if (page * kPageTokens >= from) {
        tail->blocks[page] = std::exchange(chain.blocks[page], kNone);
        blocks_[block].chain = tail, tail->live += blocks_[block].live, chain.live -= blocks_[block].live;
        break;
      }
      if (tail->blocks[page] == kNone) {
        const int32_t copy = block_for(*tail, page);
        for (const Side side : kSides) std::memcpy(block_of(side, copy), block_of(side, block), block_bytes_[side]);
      }
      vacate(cell), assign(cell, *tail, page * kPageTokens + token);
    }
  }
  if (!tail) return;
  tail->length = tail->stored = chain.length, tail->balance = chain.balance;
  // Until the balance is set, it needs all rows.
  tail->sealed = chain.sealed ? std::max(chain.sealed, first_page * kPageTokens) : 0;
  for (const Side side : kSides) {
    for (int head = 0; is_pack(side) && head < geometry.heads; head++) {
      const auto copy = [&](int first, int last) {
        for (int at = first; at < last; at++) {
          std::copy_n(exact_row(chain, side, head, at), geometry.widths[side], exact_row(*tail, side, head, at));
        }
      };
      copy(0, kSinkTokens), copy(tail->sealed, tail->length);
    }
  }
}

void Layer::cut(Chain& chain, int length) {
  split_off_tail(chain, length);
  // Rejected drafts are like the text around them. After more than that, the queries may have been another client's.
  if (length < kOpeningTokens || chain.length - length > kPageTokens) chain.moment.clear();
  chain.length = chain.stored = length, chain.sealed = std::min(chain.sealed, length);
  chain.blocks.resize(pages_for(length));
  if (length < kOpeningTokens && !chain.opening[kKeys].empty()) begin_again(chain);
}

void Layer::begin_again(Chain& chain) {
  chain.sealed = 0;
  std::fill(chain.balance.begin(), chain.balance.end(), 0);
  for (const Side side : kSides) {
    const int row = geometry.row(side);
    chain.opening[side].resize(chain.length * row);
    for (int at = 0; at < chain.length; at++) set_exact_row(chain, side, at, &chain.opening[side][at * row]);
  }
}

Half* Layer::exact_row(const Chain& chain, Side side, int head, int position) const {
  const int row = position < kSinkTokens ? position : kSinkTokens + position % kRingTokens;
  return &chain.exact[side][(head * kExactRows + row) * geometry.widths[side]];
}

void Layer::set_exact_row(Chain& chain, Side side, int position, const Half* row) const {
  const int width = geometry.widths[side];
  for (int head = 0; is_pack(side) && head < geometry.heads; head++) {
    std::copy_n(row + head * width, width, exact_row(chain, side, head, position));
  }
}

Call Layer::call_on(Chain& chain, const Span& span) const {
  Call call{};
  for (const Side side : kSides) {
    const int width = geometry.widths[side];
    const int64_t row_bytes = width * sizeof(Half);
    Pool& pool = side == kKeys ? call.kv.keys : call.kv.values;
    pool.family = heads_[side][0].format.family, pool.width = width;
    pool.pages = pools_[side].data(), pool.blocks = blocks_.size(), pool.block_stride = block_bytes_[side];
    pool.heads = heads_[side].data(), pool.scale = unit_scales_.data();
    uint8_t* const exact = reinterpret_cast<uint8_t*>(chain.exact[side].get());
    pool.exact = {exact, Dtype::kFloat16, 1, geometry.heads, kExactRows, width, 0, kExactRows * row_bytes, row_bytes};
  }
  call.kv.kv_heads = geometry.heads, call.kv.sequences = 1, call.kv.spans = &span;
  call.kv.table_width = int32_t(chain.blocks.size()), call.kv.block_table = chain.blocks.data();
  call.kv.balance = chain.balance.data(), call.kv.moment = chain.moment.empty() ? nullptr : chain.moment.data();
  return call;
}

Tensor Layer::chunk_of(Side side, const Half* rows, int count) const {
  uint8_t* const data = reinterpret_cast<uint8_t*>(const_cast<Half*>(rows));
  const int64_t width = geometry.widths[side], bytes = width * sizeof(Half);
  return {data, Dtype::kFloat16, 1, geometry.heads, count, width, 0, bytes, geometry.heads * bytes};
}

Call Layer::begin_store(Chain& chain, const Rows& rows, int first, int count, Span& span) {
  const int end = chain.stored + count, seal_to = std::max(chain.sealed, (end / kPageTokens - 1) * kPageTokens);
  span = {0, 0, chain.stored, chain.sealed, seal_to, 0, count};
  for (int page = chain.sealed / kPageTokens; page < pages_for(seal_to); page++) block_for(chain, page);
  // A latent is also the values, so its rounding is not shaped.
  if (is_pack(kKeys) && !geometry.latent) chain.moment.resize(geometry.heads * moment_size(geometry.widths[kKeys]));
  Call call = call_on(chain, span);
  call.k = chunk_of(kKeys, &rows.sides[kKeys][size_t(first) * geometry.row(kKeys)], count);
  call.v = chunk_of(kValues, &rows.sides[kValues][size_t(first) * geometry.row(kValues)], count);
  call.ahead = true;
  return call;
}

void Layer::end_store(Chain& chain, const Rows& rows, int first, const Span& span) {
  for (int page = chain.sealed / kPageTokens; page < pages_for(span.seal_to); page++) free_if_empty(chain, page);
  chain.sealed = span.seal_to, chain.stored += span.tokens;
  for (const Side side : kSides) {
    const size_t row = geometry.row(side);
    if (!is_pack(kKeys) || span.length >= kOpeningTokens || chain.opening[side].size() != span.length * row) continue;
    const auto from = rows.sides[side].begin() + first * row;
    chain.opening[side].insert(chain.opening[side].end(), from,
                               from + std::min(span.tokens, kOpeningTokens - span.length) * row);
  }
}

void Layer::rewrite(Side side, const std::function<bool(int)>& changed, const std::function<void(int, Half*)>& read) {
  const int row = geometry.row(side), width = geometry.widths[side];
  std::vector<Half> rows(kPageTokens * row);
  std::vector<float> shaping(geometry.heads * width * width);
  std::byte* const scratch = scratch_memory(kernels.scratch_bytes);
  for (Chain& chain : chains_) {
    Span span{};
    Call call = call_on(chain, span);
    (side == kKeys ? call.k : call.v) = chunk_of(side, rows.data(), kPageTokens);
    const bool shapes = side == kKeys && is_pack(side) && chain.sealed;
    bool prepared = false;
    for (int page = 0; page < int(chain.blocks.size()); page++) {
      if (chain.blocks[page] == kNone) continue;
      const int32_t *const cells = &cells_[chain.blocks[page] * kPageTokens], base = page * kPageTokens;
      const auto moved =
          std::find_if(cells, cells + kPageTokens, [&](int cell) { return cell != kNone && changed(cell); });
      if (moved == cells + kPageTokens) continue;
      for (int token = 0, at = base; token < kPageTokens; token++, at++) {
        Half* const fresh = &rows[token * row];
        read(cells[token] == kNone ? *moved : cells[token], fresh);  // a stand-in keeps the page's mean true
        if (at < chain.length && (at < kSinkTokens || at >= chain.sealed)) set_exact_row(chain, side, at, fresh);
        if (size_t(at) * row < chain.opening[side].size()) std::copy_n(fresh, row, &chain.opening[side][at * row]);
      }
      if (is_pack(side) && base >= chain.sealed) continue;
      span = {0, 0, base, base, base + kPageTokens, 0, kPageTokens};
      for (int head = 0; head < geometry.heads; head++) {
        float* const matrix = &shaping[head * width * width];
        if (shapes && !prepared) kernels.prepare_seal(call, 0, head, matrix, scratch);
        kernels.encode(call, side == kKeys, 0, head, page, shapes && matrix[0] > 0 ? matrix : nullptr, scratch);
      }
      prepared = true;
    }
  }
}

}  // namespace kvpack::ggml
