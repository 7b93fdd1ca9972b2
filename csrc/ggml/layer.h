// One layer's pages, addressed by llama.cpp's cells.
//
// llama.cpp tells a backend neither of sequences nor of removals. It writes a token to any free cell, and a mask says
// which cells each query sees. So a layer keeps *chains*: runs of tokens that were each written after the one before,
// with pages, exact rows and statistics as a sequence has them. A cell belongs to one chain until it is written again.
// Usually a sequence is one chain. One that shares a prefix, or has lost its middle, sees several stretches of chains.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "ggml/memory.h"
#include "ggml/spec.h"
#include "isa.h"

namespace kvpack::ggml {

using Half = uint16_t;
constexpr int32_t kNone = -1;
// The tokens that set a chain's balance.
constexpr int kOpeningTokens = 2 * kPageTokens;

struct Geometry {
  int heads, widths[2];  // by Side. A latent is the keys of one head, and its rotary part the values.
  bool latent;

  int row(Side side) const { return heads * widths[side]; }
};

struct Chain {
  int64_t serial;
  int origin;      // where its position 0 stands in the sequence that it went on from
  int length = 0;  // the positions that were given a cell
  int stored = 0;  // those whose rows have arrived, which between steps is all
  int sealed = 0;
  int live = 0;                      // its cells
  std::vector<int32_t> blocks;       // by page; kNone if it has no cell
  std::unique_ptr<Half[]> exact[2];  // by Side: [heads][kExactRows][width]
  std::vector<float> balance, moment;
  // By Side, its first rows [tokens][heads * width]. A server reuses a few opening tokens for the next client, whose
  // statistics should be its own. These rows let the chain begin again without rounding them twice.
  std::vector<Half> opening[2];
};

struct Place {
  Chain* chain;  // null for an empty cell
  int position;
};

// The rows of some tokens: [tokens][heads * width], by Side.
struct Rows {
  std::vector<Half> sides[2];
};

class Layer {
 public:
  // Throws std::invalid_argument, with the reason, if the format cannot hold such heads.
  Layer(const Kernels& kernels, const Geometry& geometry, const LayerFormat& format, int cells);

  const Kernels& kernels;
  const Geometry geometry;
  const std::string format_name;

  Place place_of(int cell) const {
    const int32_t slot = slots_[cell];
    if (slot == kNone) return {nullptr, 0};
    const Block& block = blocks_[slot / kPageTokens];
    return {block.chain, block.page * kPageTokens + slot % kPageTokens};
  }
  // The cells of the positions from this cell's to the end of its page.
  const int32_t* cells_from(int cell) const { return &cells_[slots_[cell]]; }

  void release(int cell);
  void clear();
  Chain& start_chain(int origin);
  // Drops a chain's positions from `length` on. Cells among them move to a chain of their own: they may be in use.
  void cut(Chain& chain, int length);
  void assign(int cell, Chain& chain, int position);

  // A call on one chain, without tensors. It is valid until a cell changes.
  Call call_on(Chain& chain, const Span& span) const;
  // Lets `run` write `count` of the rows, from `first` on, to the positions that follow the chain's stored ones.
  template <class Run>
  void store(Chain& chain, const Rows& rows, int first, int count, const Run& run) {
    Span span;
    Call call = begin_store(chain, rows, first, count, span);
    run(call, span);
    end_store(chain, rows, first, span);
  }

  // A token as attention sees it, or better: [heads * width].
  void read_row(Side side, Place place, float* row) const;
  // Encodes again each page in which changed(cell) holds. read(cell, row) gives the present row of any cell.
  void rewrite(Side side, const std::function<bool(int)>& changed, const std::function<void(int, Half*)>& read);

  bool is_pack(Side side) const { return heads_[side][0].format.family == Family::kPack; }
  Half* exact_row(const Chain& chain, Side side, int head, int position) const;
  size_t block_bytes(Side side) const { return block_bytes_[side]; }
  uint8_t* block_of(Side side, int32_t block) const { return pools_[side].data() + block * block_bytes_[side]; }

 private:
  struct Block {
    Chain* chain;
    int32_t page, live;
  };

  int32_t block_for(Chain& chain, int page);
  void free_if_empty(Chain& chain, int page);
  void vacate(int cell);
  void split_off_tail(Chain& chain, int from);
  void begin_again(Chain& chain);
  void set_exact_row(Chain& chain, Side side, int position, const Half* row) const;
  Tensor chunk_of(Side side, const Half* rows, int count) const;
  Call begin_store(Chain& chain, const Rows& rows, int first, int count, Span& span);
  void end_store(Chain& chain, const Rows& rows, int first, const Span& span);

  std::vector<HeadLayout> heads_[2];
  size_t block_bytes_[2];
  std::vector<float> unit_scales_;
  LazyMemory pools_[2];
  // A slot is block * kPageTokens + the token's place in its page.
  std::vector<int32_t> slots_;  // by cell
  std::vector<int32_t> cells_;  // by slot
  std::vector<Block> blocks_;
  std::vector<int32_t> free_blocks_;
  std::list<Chain> chains_;
  int64_t serials_ = 0;
};

}  // namespace kvpack::ggml
