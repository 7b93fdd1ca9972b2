#include "ggml/step.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <tuple>

#include "ggml/drift.h"
#include "latent/latent.h"
#include "operations.h"
#include "require.h"

namespace kvpack::ggml {
namespace {

// Each chain has exact rows of its own, so keys that swing back and forth must not start them without end.
constexpr int kMostStretches = 8;

// Positions [first, last) of a chain.
struct Stretch {
  Chain* chain;
  int first, last;

  bool operator==(const Stretch& other) const {
    return chain == other.chain && first == other.first && last == other.last;
  }
};

// Consecutive tokens of the batch, within one slice.
struct Tokens {
  int first, count;
};

struct Write : Tokens {
  Chain* chain;
  int position;
};

// Tokens that see the same stretches, but for one that may grow by a position with each token.
struct Read : Tokens {
  std::vector<Stretch> stretches;  // as the first token sees them
  int growing = kNone;
  int window = 0;
};

Tensor part_of(Tensor tensor, Tokens tokens) {
  tensor.data +=
      tokens.first / tensor.tokens * tensor.batch_stride + tokens.first % tensor.tokens * tensor.token_stride;
  tensor.batch = 1, tensor.tokens = tokens.count;
  return tensor;
}

void store(Layer& layer, const Rows& rows, const Write& write, const Tensor& q, int threads) {
  layer.store(*write.chain, rows, write.first, write.count, [&](Call& call, Span& span) {
    span.start = span.length;
    if (!layer.geometry.latent) call.q = q;
    run(layer.kernels, call, threads);
  });
}

// Adds the next token to the last write or, if the keys have drifted, to a new chain. Its sequence has `stretches`.
void append(Layer& layer, const Arrival& arrival, std::vector<Write>& writes, int& stretches) {
  const Write last = writes.back();
  const Chain& chain = *last.chain;
  const int token = last.first + last.count;
  if (chain.length % kPageTokens == 0 && last.position == chain.stored && stretches < kMostStretches &&
      keys_have_drifted(layer, chain, &arrival.rows.sides[kKeys][size_t(last.first) * layer.geometry.row(kKeys)])) {
    if (!last.count) writes.pop_back();
    writes.push_back({{token, 0}, &layer.start_chain(chain.origin + chain.length), 0}), stretches++;
  }
  Write& write = writes.back();
  layer.assign(arrival.cells[token], *write.chain, write.position + write.count++);
}

class Step {
 public:
  Step(Layer& layer, const Arrival& arrival, const Attention& attention, int threads)
      : layer_(layer), arrival_(arrival), attention_(attention), mask_(attention.mask), threads_(threads) {}

  void run() {
    place_tokens();
    sees_empty_cells_ = false;  // until now, those of the later tokens were
    list_reads();
    const bool fused = is_causal();
    for (size_t i = 0; !fused && i < writes_.size(); i++) {
      store(layer_, arrival_.rows, writes_[i], part_of(attention_.q, writes_[i]), threads_);
    }
    for (const Read& read : reads_) attend(read, fused);
    require(!sees_empty_cells_, "A token attends to cells that were never written, or whose saved state was refused.");
  }

 private:
  const Half* mask_row(int token) const {
    const size_t at = token / mask_.tokens * mask_.slice_stride + token % mask_.tokens * mask_.token_stride;
    return reinterpret_cast<const Half*>(mask_.data + at);
  }
  const int32_t* column_cells(int token) const { return mask_.cells + token / mask_.tokens * mask_.cells_stride; }
  static bool is_hidden(Half entry) { return entry & 0x7FFF; }

  void find_visible(int token, std::vector<Stretch>& found) {
    static constexpr Half kAllVisible[kPageTokens] = {};
    const Half* const row = mask_row(token);
    const int32_t* const cells = column_cells(token);
    found.clear();
    for (int column = 0, count; column < mask_.columns; column += count) {
      count = 1;
      if (is_hidden(row[column])) continue;
      const auto [chain, position] = layer_.place_of(cells[column]);
      sees_empty_cells_ |= !chain;
      if (!chain) continue;
      // Mostly the rest of the page follows.
      const int32_t* const following = layer_.cells_from(cells[column]);
      const int most = std::min(kPageTokens - position % kPageTokens, mask_.columns - column);
      if (!std::memcmp(row + column, kAllVisible, most * sizeof(Half)) &&
          !std::memcmp(cells + column, following, most * sizeof(int32_t))) {
        count = most;
      }
      while (count < most && !is_hidden(row[column + count]) && cells[column + count] == following[count]) count++;
      add(found, {chain, position, position + count});
    }
    if (found.size() < 2) return;
    std::vector<Stretch> unsorted = std::move(found);
    std::sort(unsorted.begin(), unsorted.end(), [](const Stretch& a, const Stretch& b) {
      return std::tie(a.chain->serial, a.first) < std::tie(b.chain->serial, b.first);
    });
    found.clear();
    for (const Stretch& stretch : unsorted) add(found, stretch);
  }

  static void add(std::vector<Stretch>& stretches, Stretch next) {
    if (stretches.empty() || stretches.back().chain != next.chain || stretches.back().last != next.first) {
      return stretches.push_back(next);
    }
    stretches.back().last = next.last;
  }

  // `column` is where to begin looking, and is left at the previous token's.
  bool sees_previous(int token, int& column) const {
    if (token % mask_.tokens == 0) return false;
    const int32_t *const cells = column_cells(token), *const end = cells + mask_.columns;
    const int32_t* at = std::find(cells + column, end, arrival_.cells[token - 1]);
    if (at == end) at = std::find(cells, end, arrival_.cells[token - 1]);
    column = at == end ? 0 : int(at - cells);
    return at != end && !is_hidden(mask_row(token)[column]);
  }

  // The chain that ends with the latest token that this one sees. A poor choice would cost time, but not be wrong.
  Chain& chain_for(int token) {
    find_visible(token, visible_);
    if (visible_.empty()) return layer_.start_chain(0);
    const auto rank = [](const Stretch& s) { return std::pair(s.chain->origin + s.last, s.last == s.chain->length); };
    const Stretch latest = *std::max_element(visible_.begin(), visible_.end(),
                                             [&](const Stretch& a, const Stretch& b) { return rank(a) < rank(b); });
    Chain& chain = *latest.chain;
    if (latest.last == chain.length) return chain;
    if (chain.stored < chain.length) return layer_.start_chain(chain.origin + latest.last);  // another went on from it
    layer_.cut(chain, latest.last);
    return chain;
  }

  void place_tokens() {
    for (const int32_t cell : arrival_.cells) layer_.release(cell);
    for (int token = 0, column = 0, stretches = 0; token < int(arrival_.cells.size()); token++) {
      if (!sees_previous(token, column)) {
        Chain& chain = chain_for(token);
        writes_.push_back({{token, 0}, &chain, chain.length});
        stretches = int(visible_.size());
      }
      append(layer_, arrival_, writes_, stretches);
    }
  }

  static bool extend(Read& read, const std::vector<Stretch>& next) {
    if (next.size() != read.stretches.size()) return false;
    int growing = kNone, window = read.window;
    for (int i = 0; i < int(next.size()); i++) {
      const Stretch &first = read.stretches[i], &now = next[i];
      if (now == first) continue;
      if (growing != kNone || now.chain != first.chain || now.last != first.last + read.count) return false;
      if (!window && now.first == first.first + 1) window = now.last - now.first;
      if (now.first != std::max(first.first, window ? now.last - window : 0)) return false;
      growing = i;
    }
    if (read.count > 1 && growing != read.growing) return false;
    read.growing = growing, read.window = window, read.count++;
    return true;
  }

  // No read spans two writes.
  void list_reads() {
    auto write = writes_.begin();
    for (int token = 0; token < mask_.slices * mask_.tokens; token++) {
      find_visible(token, visible_);
      const bool begins_write = write != writes_.end() && write->first == token;
      write += begins_write;
      if (begins_write || token % mask_.tokens == 0 || !extend(reads_.back(), visible_)) {
        reads_.push_back({{token, 1}, visible_});
      }
    }
  }

  // Whether no token sees a later one. Then each read attends and stores in one call, and sees its own rows unrounded.
  bool is_causal() {
    if (writes_.empty()) return false;
    std::map<const Chain*, int> arrived;
    for (Read& read : reads_) {
      const auto [own_chain, position] = layer_.place_of(arrival_.cells[read.first]);
      int own = kNone;
      for (int s = 0; s < int(read.stretches.size()); s++) {
        const Stretch& stretch = read.stretches[s];
        if (stretch.last <= stretch.chain->stored + arrived[stretch.chain]) continue;
        if (stretch.chain != own_chain || stretch.last != position + 1) return false;
        own = s;
      }
      if (own == kNone || (read.count > 1 && read.growing != own)) return false;
      read.growing = own, arrived[own_chain] += read.count;
    }
    return true;
  }

  void attend(const Read& read, bool stores) {
    const Tensor out = part_of(attention_.out, read);
    const int parts = int(read.stretches.size());
    const size_t rows = out.heads * out.tokens;
    if (parts == 0) return void(std::memset(out.data, 0, out.tokens * out.token_stride));
    if (parts == 1) return attend_stretch(read, 0, stores, out, nullptr, attention_.options.sinks);

    std::vector<float> total(rows), lse(rows), numbers(rows * out.width);
    Tensor part = out;
    part.data = reinterpret_cast<uint8_t*>(numbers.data());
    attend_stretch(read, 0, stores, out, total.data(), attention_.options.sinks);
    for (int index = 1; index < parts; index++) {
      attend_stretch(read, index, stores, part, lse.data(), nullptr);
      for (size_t row = 0; row < rows; row++) {
        const size_t at = row / out.tokens * out.head_stride + row % out.tokens * out.token_stride;
        float *const sum = reinterpret_cast<float*>(out.data + at), *const more = &numbers[at / sizeof(float)];
        const float top = std::max(total[row], lse[row]);
        total[row] = top + std::log(std::exp(total[row] - top) + std::exp(lse[row] - top));
        const float share = std::exp(lse[row] - total[row]);
        for (int c = 0; c < out.width; c++) sum[c] += share * (more[c] - sum[c]);
      }
    }
  }

  void attend_stretch(const Read& read, int index, bool stores, const Tensor& out, float* lse, const float* sinks) {
    const Stretch& stretch = read.stretches[index];
    const bool grows = index == read.growing;
    const auto launch = [&](Call& call, Span& span) {
      span.start = stretch.first;
      call.q = part_of(attention_.q, read), call.out = out, call.lse = lse;
      call.options = attention_.options, call.options.window = grows ? read.window : 0, call.options.sinks = sinks;
      if (layer_.geometry.latent) return run_latent(layer_.kernels, {call, true, false, {}}, threads_);
      kvpack::run(layer_.kernels, call, threads_);
    };
    Chain& chain = *stretch.chain;
    if (grows && stores) return layer_.store(chain, arrival_.rows, read.first, read.count, launch);
    const int length = stretch.last + (grows ? read.count - 1 : 0), sealed = std::min(chain.sealed, length);
    Span span{0, 0, length, sealed, sealed, 0, read.count};
    Call call = layer_.call_on(chain, span);
    call.ahead = !grows;
    launch(call, span);
  }

  Layer& layer_;
  const Arrival& arrival_;
  const Attention& attention_;
  const Mask& mask_;
  const int threads_;
  std::vector<Write> writes_;
  std::vector<Read> reads_;
  std::vector<Stretch> visible_;
  bool sees_empty_cells_ = false;
};

}  // namespace

void run_step(Layer& layer, const Arrival& arrival, const Attention& attention, int threads) {
  Step(layer, arrival, attention, threads).run();
}

void store_unseen(Layer& layer, const Arrival& arrival, int threads) {
  for (const int32_t cell : arrival.cells) layer.release(cell);
  std::vector<Write> writes{{{0, 0}, &layer.start_chain(0), 0}};
  int stretches = 1;
  for (size_t token = 0; token < arrival.cells.size(); token++) append(layer, arrival, writes, stretches);
  for (const Write& write : writes) store(layer, arrival.rows, write, {}, threads);
}

}  // namespace kvpack::ggml
