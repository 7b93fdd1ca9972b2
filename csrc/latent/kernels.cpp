// A tile of query rows over a part of the context. Compiled once per instruction set, like kernels/kernels.cpp.
//
// A latent in integer codes is unpacked a page at a time, into the processor's cache, and multiplied as bytes. All else
// is gathered token by token into blocks of floats: other formats, exact rows, the new chunk and selected tokens.
#include "latent/pages-inl.h"
#include "latent/products-inl.h"

namespace kvpack::KVPACK_ISA::latent {
namespace {

// A token's row in the key pool and then in the value pool. The gap keeps rows out of each other's cache sets.
constexpr int kTokenFloats = 2 * kMaxWidth + 16;
// Wider codes are finer than weights in bytes would be.
constexpr int kMostBitsForBytes = 5;
// A query in bytes errs by about a hundredth of its scores' spread, which averages out over many tokens. A token with
// over 2^-4 of the weight seen so far is scored again in 16 bits.
constexpr float kHeavyShareBits = 4;

using FloatTokens = Matrix<kTokenFloats, 4 * kTokenFloats, 1>;
using FloatChannels = Matrix<1, 4, kTokenFloats>;
using LatentTokens = Matrix<1, 4, kPageTokens>;
using LatentChannels = Matrix<1, kPageTokens, 4>;
using RotaryTokens = Matrix<1, kMaxWidth, 4>;

struct Scratch {
  // The page in hand, with a code in each byte.
  alignas(64) uint32_t by_token[kMaxWidth / 4 * kPageTokens], by_channel[kMaxWidth / 4 * kPageTokens];
  alignas(64) uint32_t rotary[kPageTokens / 4 * kMaxWidth];
  alignas(64) float scales[kPageTokens], rotary_scales[kPageTokens], mean[kMaxWidth], coded_mean[kMaxWidth];
  alignas(64) float tokens[kPageTokens][kTokenFloats];
  Rows rows[kTileRows / kLanes];
};

class TileAttention {
 public:
  TileAttention(const LatentCall& call, const Tile& tile, Scratch& scratch)
      : call_(call),
        tile_(tile),
        span_(call.kv.spans[tile.sequence]),
        scratch_(scratch),
        keys_(call, true, tile),
        values_(call, false, tile),
        group_(int(call.q.heads / call.kv.kv_heads)),
        width_(output_width(call)),
        end_(scratch.rows + (tile.rows + kGroupRows - 1) / kGroupRows * kGroupVectors),
        earliest_(visible_to(call, span_, tile.first_row / group_)),
        latest_(visible_to(call, span_, (tile.first_row + tile.rows - 1) / group_)) {
    block_.count = 0, block_.masked = false, block_.softcap = call.options.softcap * kLog2E;
  }

  void attend(Range part, float* partial) {
    const Range coded = call_.sparse ? Range{part.last, part.last} : coded_within(part);
    const bool reads_codes = coded.first < coded.last;
    begin(reads_codes);
    if (call_.sparse) {
      const Selection& selected = call_.selected;
      const int64_t row = span_.offset / call_.q.tokens,
                    token = span_.offset % call_.q.tokens + tile_.first_row / group_;
      for (int i = part.first; i < part.last; i++) {
        const int position = selected.positions[row * selected.batch_stride + token * selected.token_stride + i];
        if (position >= earliest_.first && position < earliest_.last) gather(position);
      }
    } else {
      // The first and the newest tokens mostly weigh most. After them, few others count as heavy.
      for (int position = part.first; position < coded.first; position++) gather(position);
      for (int position = coded.last; position < part.last; position++) gather(position);
    }
    attend_floats();
    for (int page = coded.first / kPageTokens; reads_codes && page * kPageTokens < coded.last; page++) {
      attend_page(page, coded);
    }
    finish(reads_codes, partial);
  }

 private:
  // The part's tokens that are multiplied as integers.
  Range coded_within(Range part) const {
    Range coded{max(part.first, keys_.coded.first), min(part.last, keys_.coded.last)};
    if (values_.integer) coded = {max(coded.first, values_.coded.first), min(coded.last, values_.coded.last)};
    return call_.latent && keys_.integer && coded.first < coded.last ? coded : Range{part.last, part.last};
  }

  void begin(bool reads_codes) {
    const int width = int(call_.q.width);
    for (Rows* rows = scratch_.rows; rows < end_; rows++) {
      // The sums are not in use yet, and hold the query in the basis of the codes.
      Floats *const latent = rows->coded_sum, *const rotary = rows->sum;
      for (int lane = 0; lane < kLanes; lane++) {
        // Spare lanes repeat the last row.
        const int row = tile_.first_row + min(int(rows - scratch_.rows) * kLanes + lane, tile_.rows - 1);
        const Range visible = visible_to(call_, span_, row / group_);
        rows->first[lane] = visible.first, rows->last[lane] = visible.last;
        alignas(64) float query[2 * kMaxWidth];
        load_row(call_.q.type, row_of(call_.q, span_, tile_.head * group_ + row % group_, row / group_), width, query);
        const float scale = call_.options.scale * kLog2E;
        for (int c = 0; c < width; c += kLanes) store(query + c, load<Floats>(query + c) * scale);
        set_lane(rows->query, lane, query, width);
        if (!reads_codes) continue;
        keys_.query_to_codes(query), values_.query_to_codes(query + keys_.width);
        set_lane(latent, lane, query, keys_.width), set_lane(rotary, lane, query + keys_.width, values_.width);
      }
      for (int part = 0; reads_codes && part < 2; part++) {
        const PoolReader& pool = part ? values_ : keys_;
        round_numbers<Operand::kSignedBytes>(part ? rotary : latent, pool.width, pool.twice_zero, rows->bytes[part]);
        round_numbers<Operand::kWords>(part ? rotary : latent, pool.width, pool.twice_zero, rows->words[part]);
      }
      rows->top = splat(kLowestScore), rows->total = Floats{};
      for (int c = 0; c < width_; c++) rows->sum[c] = rows->coded_sum[c] = Floats{};
    }
  }

  static void set_lane(Floats* vectors, int lane, const float* numbers, int count) {
    for (int c = 0; c < count; c++) store(reinterpret_cast<float*>(vectors + c) + lane, numbers[c]);
  }

  void finish(bool reads_codes, float* partial) const {
    for (int row = 0; row < tile_.rows; row++, partial += partial_floats(width_)) {
      const Rows& rows = scratch_.rows[row / kLanes];
      const auto lane = [&](const Floats& x) { return load<float>(reinterpret_cast<const float*>(&x) + row % kLanes); };
      for (int c = 0; c < width_; c++) partial[c] = lane(rows.coded_sum[c]);
      if (reads_codes) keys_.row_from_codes(partial);
      for (int c = 0; c < width_; c++) partial[c] += lane(rows.sum[c]);
      partial[width_] = lane(rows.top), partial[width_ + 1] = lane(rows.total);
    }
  }

  void note_position(int token, int position) {
    block_.positions[token] = position;
    block_.masked |= position < latest_.first || position >= earliest_.last;
  }

  void gather(int position) {
    float* const row = scratch_.tokens[block_.count];
    keys_.read(position, row), values_.read(position, row + keys_.width);
    note_position(block_.count, position);
    if (++block_.count == kPageTokens) attend_floats();
  }

  // Empties the block of gathered tokens.
  void attend_floats() {
    if (!block_.count) return;
    for (int token = block_.count; token % kItems; token++) std::memset(scratch_.tokens[token], 0, 4 * call_.q.width);
    for (Rows* group = scratch_.rows; group < end_; group += kGroupVectors) {
      score_floats(group, {0, int(call_.q.width)}, &Rows::scores);
      for (Rows* rows = group; rows < group + kGroupVectors; rows++) {
        block_.finish_scores(*rows, {0, block_.count});
        weigh<true>(block_, *rows, width_);
      }
      sum_floats(group);
    }
    block_.count = 0, block_.masked = false;
  }

  KVPACK_STAGE void score_floats(Rows* group, Range channels, Floats (Rows::*target)[kPageTokens]) const {
    const FloatTokens tokens{scratch_.tokens[0] + channels.first};
    for (int first = 0; first < block_.count; first += kItems) {
      multiply_floats<kItems>(tokens, first, group->query + channels.first, channels.last - channels.first,
                              [&](int token, int v, Floats dots) { (group[v].*target)[token] = dots; });
    }
  }

  KVPACK_STAGE void sum_floats(Rows* group) const {
    const FloatChannels channels{scratch_.tokens[0] + (call_.latent ? 0 : keys_.width)};
    for (int first = 0; first < width_; first += kItems) {
      multiply_floats<kItems>(channels, first, group->scores, block_.count,
                              [&](int c, int v, Floats dots) { group[v].sum[c] += dots; });
    }
  }

  void attend_page(int page, Range coded) {
    unpack_page(page, coded);
    const int next = (page + 1) * kPageTokens < coded.last ? page + 1 : page;
    for (int at = 0; values_.integer && at < values_.bytes_per_page(); at += 64)
      prefetch(uintptr_t(values_.page(next)) + at);
    const bool fine = keys_.bits > kMostBitsForBytes, fine_rotary = fine || values_.bits > kMostBitsForBytes;
    for (Rows* group = scratch_.rows; group < end_; group += kGroupVectors) {
      score_mean(group);
      if (values_.integer)
        fine_rotary ? score_rotary<Operand::kWords>(group) : score_rotary<Operand::kSignedBytes>(group);
      fine ? score_latent<Operand::kWords>(group) : score_latent<Operand::kSignedBytes>(group);
      if (!fine) rescore_heavy(group, !fine_rotary);
      fine ? sum_codes<Operand::kWords>(group, next) : sum_codes<Operand::kUnsignedBytes>(group, next);
    }
  }

  // The scales of tokens outside `coded` may be anything, even NaN.
  KVPACK_STAGE void unpack_page(int page, Range coded) {
    Scratch& to = scratch_;
    const uint8_t *const latent = keys_.page(page), *const rotary = values_.integer ? values_.page(page) : nullptr;
    block_.count = kPageTokens, block_.masked = false;
    for (int token = 0, position = page * kPageTokens; token < kPageTokens; token++, position++) {
      const bool inside = position >= coded.first && position < coded.last;
      note_position(token, inside ? position : -1);
      to.scales[token] = inside ? keys_.scale(latent, token) : 0;
      if (rotary) to.rotary_scales[token] = values_.scale(rotary, token);
      if (!rotary && inside) values_.read(position, to.tokens[token] + keys_.width);
      if (!rotary && !inside) std::memset(to.tokens[token] + keys_.width, 0, 4 * values_.width);
    }
    keys_.unpack(latent, [&to](int quad, int token, Uints codes) {
      store(to.by_token + quad * kPageTokens + token, codes);
      store(to.by_channel + quad * kPageTokens + token, transpose_quads(codes));
    });
    if (rotary) {
      values_.unpack(rotary, [&to](int quad, int channel, Uints codes) {
        store(to.rotary + quad * kMaxWidth + channel, transpose_quads(codes));
      });
    }
    keys_.balance ? keys_.load_mean(latent, to.mean) : void(std::memset(to.mean, 0, 4 * width_));
    std::memcpy(to.coded_mean, to.mean, 4 * width_);
    keys_.row_to_codes(to.coded_mean);
  }

  // This also scores a rotary part that is not in integers.
  KVPACK_STAGE void score_mean(Rows* group) const {
    if (!values_.integer) score_floats(group, {keys_.width, int(call_.q.width)}, &Rows::rest);
    for (Rows* rows = group; rows < group + kGroupVectors; rows++) {
      Floats sums[4] = {};
      for (int c = 0; c < width_; c += 4) {
        KVPACK_UNROLL
        for (int i = 0; i < 4; i++) sums[i] = fma(rows->query[c + i], splat(scratch_.mean[c + i]), sums[i]);
      }
      rows->mean_score = sums[0] + sums[1] + (sums[2] + sums[3]);
      for (int token = 0; !values_.integer && token < kPageTokens; token++) rows->rest[token] += rows->mean_score;
    }
  }

  template <Operand kOperand, int kCount = kItems>
  KVPACK_STAGE void score_rotary(Rows* group, Range tokens = {0, kPageTokens}) const {
    constexpr auto kQuery = kOperand == Operand::kWords ? &Rows::words : &Rows::bytes;
    const float* const scales = scratch_.rotary_scales;
    const auto take = [&](int token, int v, Floats dots) {
      group[v].rest[token] = fma(dots * (group[v].*kQuery)[1].step, splat(scales[token]), group[v].mean_score);
    };
    for (int first = tokens.first; first < tokens.last; first += kCount) {
      multiply_codes<kOperand, kCount>(RotaryTokens{scratch_.rotary}, first, (group->*kQuery)[1], values_.width / 4,
                                       values_.bits, take);
    }
  }

  template <Operand kOperand, int kCount = kItems>
  KVPACK_STAGE void score_latent(Rows* group, Range tokens = {0, kPageTokens}) const {
    constexpr auto kQuery = kOperand == Operand::kWords ? &Rows::words : &Rows::bytes;
    const float* const scales = scratch_.scales;
    const auto take = [&](int token, int v, Floats dots) {
      group[v].scores[token] = fma(dots * (group[v].*kQuery)[0].step, splat(scales[token]), group[v].rest[token]);
    };
    for (int first = tokens.first; first < tokens.last; first += kCount) {
      multiply_codes<kOperand, kCount>(LatentTokens{scratch_.by_token}, first, (group->*kQuery)[0], width_ / 4,
                                       keys_.bits, take);
    }
    for (int v = 0; v < kGroupVectors; v++) block_.finish_scores(group[v], tokens);
  }

  void rescore_heavy(Rows* group, bool rotary_too) const {
    constexpr int kCount = kItems < 4 ? kItems : 4;
    Floats heavy[kGroupVectors], excess = {};
    for (int v = 0; v < kGroupVectors; v++) {
      const Floats peak = block_.peak(group[v]);
      const Floats total_bits = to_floats(Uints(group[v].total)) * 0x1p-23f - 127;  // log2, to within 0.09
      heavy[v] = max(peak, group[v].top + total_bits) - kHeavyShareBits;
      excess = max(peak - heavy[v], excess);
    }
    if (!(max_lanes(excess)[0] > 0)) return;
    for (int first = 0; first < kPageTokens; first += kCount) {
      excess = Floats{};
      for (int i = 0; i < kCount * kGroupVectors; i++)
        excess = max(group[i / kCount].scores[first + i % kCount] - heavy[i / kCount], excess);
      if (!(max_lanes(excess)[0] > 0)) continue;
      if (rotary_too) score_rotary<Operand::kWords, kCount>(group, {first, first + kCount});
      score_latent<Operand::kWords, kCount>(group, {first, first + kCount});
    }
  }

  // Meanwhile the first group asks memory for the `next` page.
  template <Operand kOperand>
  KVPACK_STAGE void sum_codes(Rows* group, int next) const {
    Floats totals[kGroupVectors], steps[kGroupVectors];
    for (int v = 0; v < kGroupVectors; v++) {
      Rows& rows = group[v];
      totals[v] = weigh<kOperand == Operand::kWords>(block_, rows, width_);
      for (int token = 0; token < kPageTokens; token++) rows.scores[token] *= scratch_.scales[token];
      round_numbers<kOperand>(rows.scores, kPageTokens, keys_.twice_zero, rows.weights);
      steps[v] = rows.weights.step;
    }
    const float* const mean = scratch_.coded_mean;
    const int width = width_, bits = keys_.bits;
    uintptr_t ahead = uintptr_t(keys_.page(next));
    const int stride = group == scratch_.rows ? (keys_.bytes_per_page() * kItems / width + 63) / 64 * 64 : 0;
    for (int first = 0; first < width; first += kItems, ahead += stride) {
      for (int at = 0; at < stride; at += 64) prefetch(ahead + at);
      multiply_codes<kOperand, kItems>(LatentChannels{scratch_.by_channel}, first, group->weights, kPageTokens / 4,
                                       bits, [&](int c, int v, Floats dots) {
                                         Floats& sum = group[v].coded_sum[c];
                                         sum = fma(dots, steps[v], fma(splat(mean[c]), totals[v], sum));
                                       });
    }
  }

  const LatentCall& call_;
  const Tile& tile_;
  const Span& span_;
  Scratch& scratch_;
  const PoolReader keys_, values_;
  const int group_, width_;  // query heads for each KV head, and the output's width
  Rows* const end_;
  const Range earliest_, latest_;  // what the tile's first and last rows see
  Block block_;
};

void attend(const LatentCall& call, const Tile& tile, Range part, float* partial, void* scratch) {
  TileAttention(call, tile, *static_cast<Scratch*>(scratch)).attend(part, partial);
}

}  // namespace

extern const LatentKernels kKernels;
const LatentKernels kKernels = {sizeof(Scratch), attend};

}  // namespace kvpack::KVPACK_ISA::latent
