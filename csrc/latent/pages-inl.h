// Reads one pool of one sequence and head: a whole page as bytes, or a single token as floats.
#pragma once

#include "kernels/fp4_stages-inl.h"
#include "kernels/rotation-inl.h"
#include "latent/latent.h"

namespace kvpack::KVPACK_ISA::latent {

// Turns each four lanes of four depths into four depths of four lanes.
struct TransposeQuads {
  static constexpr int source(int i) { return i / 16 * 16 + i % 4 * 4 + i / 4 % 4; }
};

KVPACK_INLINE Uints transpose_quads(Uints quads) { return Uints(shuffle<TransposeQuads>(Bytes(quads), Bytes(quads))); }

template <class Function>
KVPACK_INLINE void with_code_bits(int bits, const Function& function) {
  if (bits == 2) return function(Constant<2>{});
  if (bits == 3) return function(Constant<3>{});
  if (bits == 4) return function(Constant<4>{});
  if (bits == 5) return function(Constant<5>{});
  if (bits == 6) return function(Constant<6>{});
  function(Constant<8>{});
}

// The codes of a page, in the terms of kvpack/codecs/lanes.py.
struct Codes {
  const uint8_t* bytes;
  int quads, lanes;

  // A vector of lanes from `lane` on, which is a multiple of kLanes.
  template <int kBits>
  KVPACK_INLINE Uints at(int quad, int lane) const {
    constexpr int kQuads = group_quads(kBits), kHalf = kPageTokens / 2;
    const uint8_t* const group = bytes + quad / kQuads * group_words(kBits) * 4 * lanes;
    if (kQuads == 8 && quad >= quads / kQuads * kQuads) {
      return unpack_quad<kBits>(group + 4 * (lane % kHalf), 4 * kHalf, quad % kQuads + lane / kHalf * 4);
    }
    return unpack_quad<kBits>(group + 4 * lane, 4 * lanes, quad % kQuads);
  }
};

class PoolReader {
 public:
  PoolReader(const Call& call, bool keys, const Tile& tile)
      : pool_(keys ? call.kv.keys : call.kv.values),
        kv_(call.kv),
        chunk_(keys ? call.k : call.v),
        span_(kv_.spans[tile.sequence]),
        tile_(tile),
        keys_(keys),
        format_(format_of(pool_, tile.head)),
        width(pool_.width),
        bits(format_.bits),
        rotated(format_.family == Family::kPack),
        integer(rotated || format_.family == Family::kInt8),
        twice_zero(rotated ? (1 << bits) - 1 : 256),
        coded{rotated ? kSinkTokens : 0, coded_before(pool_, span_)},
        balance(keys && rotated ? balance_of(kv_, tile.sequence, tile.head) : nullptr) {}

  const uint8_t* page(int index) const { return page_of(kv_, pool_, tile_.sequence, tile_.head, index); }
  int bytes_per_page() const { return page_bytes(format_, width, keys_); }

  // Both serve only the integer formats. Only pack keys have a mean.
  float scale(const uint8_t* page, int token) const {
    const uint8_t* const scales = page + code_bytes(format_, width);
    if (!rotated) return load<float>(scales + 4 * token);
    const uint32_t widened = uint32_t{load<uint16_t>(scales + 2 * token)} << 15;
    return load<float>(&widened);
  }
  void load_mean(const uint8_t* page, float* mean) const {
    load_row_as<Dtype::kFloat16>(page + code_bytes(format_, width) + 2 * kPageTokens, width, mean);
  }

  // Calls take(quad, lane, codes) for all of a page.
  template <class Take>
  KVPACK_INLINE void unpack(const uint8_t* page, const Take& take) const {
    const Codes codes = codes_of(page);
    with_code_bits(bits, [&](auto bits) {
      constexpr int kQuads = group_quads(bits);
      const int whole = codes.quads / kQuads * kQuads, stride = 4 * codes.lanes;
      const uint8_t* group = page;
      for (int quad = 0; quad < whole; quad += kQuads, group += group_words(bits) * stride) {
        for (int lane = 0; lane < codes.lanes; lane += kLanes) {
          KVPACK_UNROLL
          for (int i = 0; i < kQuads; i++) take(quad + i, lane, unpack_quad<bits>(group + 4 * lane, stride, i));
        }
      }
      for (int quad = whole; quad < codes.quads; quad++) {
        for (int lane = 0; lane < codes.lanes; lane += kLanes) take(quad, lane, codes.at<bits>(quad, lane));
      }
    });
  }

  // From the model's basis into that of the codes: a query, or a row like the stored ones.
  void query_to_codes(float* row) const {
    for (int c = 0; balance && c < width; c += kLanes)
      store(row + c, load<Floats>(row + c) * load<Floats>(balance + c));
    if (rotated) rotate(row, width);
  }
  void row_to_codes(float* row) const {
    for (int c = 0; balance && c < width; c += kLanes)
      store(row + c, load<Floats>(row + c) / load<Floats>(balance + c));
    if (rotated) rotate(row, width);
  }
  void row_from_codes(float* row) const {
    if (rotated) unrotate(row, width);
    for (int c = 0; balance && c < width; c += kLanes)
      store(row + c, load<Floats>(row + c) * load<Floats>(balance + c));
  }

  // A token as attention sees it, wherever it lies.
  KVPACK_STAGE void read(int position, float* row) const {
    if (position >= span_.length) {
      constexpr int kTokensAhead = 12;  // the rows of a chunk lie too far apart for the processor to foresee
      const uint8_t* const from = row_of(chunk_, span_, tile_.head, position - span_.length);
      prefetch_bytes(from, width * bits_of(chunk_.type) / 8, kTokensAhead * chunk_.token_stride);
      return load_row(chunk_.type, from, width, row);
    }
    if (position < coded.first || position >= coded.last) {
      return load_row(pool_.exact.type, exact_row_of(pool_, span_, tile_.head, position), width, row);
    }
    const uint8_t* const from = page(position / kPageTokens);
    const int token = position % kPageTokens;
    if (integer) return read_integers(from, token, row);
    if (format_.family == Family::kFp4) return read_fp4(from, token, row);
    const uint8_t* const numbers = from + token * width * bits / 8;
    if (bits > 8) return load_row(format_.dtype, numbers, width, row);
    const bool e4m3 = format_.dtype == Dtype::kFp8E4M3;
    (e4m3 ? load_row_as<Dtype::kFp8E4M3> : load_row_as<Dtype::kFp8E5M2>)(numbers, width, row);
    const float unit = pool_.scale[tile_.head] * (e4m3 ? kE4M3Factor : 1);
    for (int c = 0; c < width; c += kLanes) store(row + c, load<Floats>(row + c) * unit);
  }

 private:
  Codes codes_of(const uint8_t* page) const {
    return keys_ ? Codes{page, width / 4, kPageTokens} : Codes{page, kPageTokens / 4, width};
  }

  // One token's codes, in the order of its channels.
  void gather_codes(const uint8_t* page, int token, uint8_t* out) const {
    const Codes codes = codes_of(page);
    with_code_bits(bits, [&](auto bits) {
      for (int c = 0; keys_ && c < width; c += 4)
        store(out + c, uint32_t{codes.at<bits>(c / 4, token / kLanes * kLanes)[token % kLanes]});
      for (int c = 0; !keys_ && c < width; c += kLanes)
        store_codes<uint8_t>(out, c, codes.at<bits>(token / 4, c) >> 8 * (token % 4));
    });
  }

  void read_integers(const uint8_t* page, int token, float* row) const {
    alignas(64) uint8_t codes[kMaxWidth];
    gather_codes(page, token, codes);
    const float unit = scale(page, token), zero = twice_zero / 2.f;
    for (int c = 0; c < width; c++) row[c] = (codes[c] - zero) * unit;
    row_from_codes(row);
    if (!balance) return;
    alignas(64) float mean[kMaxWidth];
    load_mean(page, mean);
    for (int c = 0; c < width; c += kLanes) store(row + c, load<Floats>(row + c) + load<Floats>(mean + c));
  }

  void read_fp4(const uint8_t* page, int token, float* row) const {
    alignas(64) uint8_t codes[kMaxWidth];
    gather_codes(page, token, codes);
    const int block = format_.scale_block;
    const float half = has_static_scale(format_) ? pool_.scale[tile_.head] / 2 : 0.5f;
    for (int first = 0; first < width; first += block) {
      const uint8_t scale_bytes[kStrip] = {page[code_bytes(format_, width) + first / block * kPageTokens + token]};
      Floats scales[kStripVectors];
      load_block_scales(format_.block_scale, scale_bytes, scales);
      for (int c = first; c < first + block; c++) row[c] = (kE2M1Levels[0][codes[c]] - kE2M1Zero) * half * scales[0][0];
    }
  }

  const Pool& pool_;
  const PagedKV& kv_;
  const Tensor& chunk_;
  const Span& span_;
  const Tile& tile_;
  const bool keys_;
  const Format format_;

 public:
  const int width, bits;
  const bool rotated, integer;
  const int twice_zero;  // twice the code that stands for zero
  const Range coded;     // the positions that are read from pages
  const float* const balance;
};

}  // namespace kvpack::KVPACK_ISA::latent
