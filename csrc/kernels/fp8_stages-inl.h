// Whole pages of FP8 through bfloat16 dot products, where the vector layer has them. Widening to float32 costs as much
// as the products with four rows; here a table gives each byte's two halves, and an instruction does twice the work.
#pragma once

#include "kernels/floats-inl.h"
#include "kernels/weights-inl.h"

namespace kvpack::KVPACK_ISA {

#ifdef KVPACK_BFLOAT_DOTS

constexpr int kFp8Channels = sizeof(Bytes);  // decoded at once

inline bool reads_as_bfloats(const Format& format, int width) {
  return format.family == Family::kFp8 && width % kFp8Channels == 0 && has_fast_bfloat_dots();
}

// The low and the high byte of the bfloat16 for each magnitude.
struct Fp8Table {
  alignas(64) uint8_t halves[2][128] = {};

  constexpr Fp8Table(int mantissa_bits, int first_special) {
    const int hidden = 1 << mantissa_bits, bias = 64 / hidden - 1;
    for (int code = 1; code < 128; code++) {
      int exponent = code < hidden ? 1 : code / hidden, mantissa = code < hidden ? code : hidden + code % hidden;
      while (mantissa < hidden) mantissa *= 2, exponent--;
      if (code >= first_special) exponent = 255 - 127 + bias;
      const int bits = (exponent + 127 - bias) << 7 | (mantissa - hidden) << (7 - mantissa_bits);
      halves[0][code] = uint8_t(bits), halves[1][code] = uint8_t(bits >> 8);
    }
  }
};
constexpr Fp8Table kE4M3Table(3, 0x7F), kE5M2Table(2, 0x7C);

// Of each 16 elements, the first or the last 8 of two vectors, in turns.
template <int kHalf>
struct Zip {
  static constexpr int source(int i) { return i / 16 * 16 + 8 * kHalf + i % 16 / 2 + i % 2 * kFp8Channels; }
};

class Fp8Decoder {
 public:
  explicit Fp8Decoder(Dtype dtype) {
    std::memcpy(table_, (dtype == Dtype::kFp8E4M3 ? kE4M3Table : kE5M2Table).halves, sizeof table_);
  }

  // out[0] gets the first 8 of each 16 codes, and out[1] the last 8.
  KVPACK_INLINE void decode(Bytes codes, Uints* out) const {
    const Bytes low = look_up(table_[0], table_[1], codes),
                high = look_up(table_[2], table_[3], codes) | (codes & 0x80);
    out[0] = Uints(shuffle<Zip<0>>(low, high)), out[1] = Uints(shuffle<Zip<1>>(low, high));
  }

 private:
  Bytes table_[4];
};

// The high halves of the lanes of two vectors: in order, or as `decode` orders the channels of four.
struct HighWords {
  static constexpr int source(int i) { return 2 * i + 1; }
};
template <int kHalf>
struct AsDecoded {
  static constexpr int source(int i) { return i / 4 * 8 + 4 * kHalf + i % 4; }
};

KVPACK_INLINE Floats nearest_bfloats(Floats x) { return Floats(round_to_bfloat16(x) << 16); }
KVPACK_INLINE Uints pack_bfloats(Floats a, Floats b) { return Uints(shuffle<HighWords>(Ushorts(a), Ushorts(b))); }

// From `plain`, before it is scaled. Two digits hold a float16 exactly, and 16 bits of a float32.
inline void round_query_to_bfloats(int width, Query& query) {
  for (int c = 0; c < width; c += kFp8Channels) {
    Floats parts[2][4];
    for (int i = 0; i < 4; i++) {
      const Floats x = load<Floats>(query.plain + c + i * kLanes);
      parts[kHigh][i] = nearest_bfloats(x), parts[kLow][i] = nearest_bfloats(x - parts[kHigh][i]);
    }
    for (const Digit digit : {kHigh, kLow}) {
      const Uints first = pack_bfloats(parts[digit][0], parts[digit][1]),
                  second = pack_bfloats(parts[digit][2], parts[digit][3]);
      store(query.rounded[digit].slots + c / 2, shuffle<AsDecoded<0>>(first, second));
      store(query.rounded[digit].slots + c / 2 + kLanes, shuffle<AsDecoded<1>>(first, second));
    }
  }
}

struct Fp8Page {
  Dtype dtype;
  int width, query_digits;
  const uint8_t* codes;
  float scale;  // for keys, with the query's
  uintptr_t ahead;
};

template <int kRows>
KVPACK_STAGE void score_fp8(const Fp8Page& page, const Block block) {
  constexpr int kTokens = 4;
  const Fp8Decoder decoder(page.dtype);
  const int width = page.width;
  const bool two_digits = page.query_digits == 2;
  const uint8_t* row = page.codes;
  uintptr_t ahead = page.ahead;
  for (int first = 0; first < kPageTokens; first += kLanes) {
    Floats products[kRows][kLanes / kTokens];
    for (int group = 0; group < kLanes / kTokens; group++, row += kTokens * width) {
      Floats sums[kRows][kTokens] = {};
      for (int64_t channel = 0; channel < width; channel += kFp8Channels) {
        read_ahead<kTokens * kFp8Channels>(ahead);
        Uints keys[kTokens][2];
        KVPACK_UNROLL
        for (int t = 0; t < kTokens; t++) decoder.decode(load<Bytes>(row + t * width + channel), keys[t]);
        const auto add = [&](Digit digit) __attribute__((always_inline)) {
          KVPACK_UNROLL
          for (int j = 0; j < 2 * kRows; j++) {
            const int r = j % kRows, half = j / kRows;
            const Uints query = load<Uints>(block.queries[r].rounded[digit].slots + channel / 2 + half * kLanes);
            KVPACK_UNROLL
            for (int t = 0; t < kTokens; t++) dot_bfloats(sums[r][t], keys[t][half], query);
          }
        };
        add(kHigh);
        if (two_digits) add(kLow);
      }
      KVPACK_UNROLL
      for (int r = 0; r < kRows; r++) products[r][group] = combine_each<kTokens>(sums[r], Add{});
    }
    KVPACK_UNROLL
    for (int r = 0; r < kRows; r++) {
      store(block.page_rows[r].scores + first,
            combine_each<kLanes / kTokens, kTokens>(products[r], Add{}) * page.scale);
    }
  }
}

// Takes the channels of two tokens in turns, in the order that `decode` turns into that of the channels.
struct TokenPairs {
  alignas(64) uint8_t sources[2][kFp8Channels] = {};

  constexpr TokenPairs() {
    for (int i = 0; i < 2 * kFp8Channels; i++) {
      const int half = i / kFp8Channels, at = i % kFp8Channels;
      const int channel = 32 * half + at % 16 / 8 * 16 + at / 16 * 4 + at % 8 / 2;
      sources[half][at] = uint8_t(channel + at % 2 * kFp8Channels);
    }
  }
};
constexpr TokenPairs kTokenPairs;

// The probabilities are rounded to bfloat16, in their total too.
template <int kRows>
KVPACK_STAGE void sum_fp8(const Fp8Page& page, const Block block) {
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    PageRow& row = block.page_rows[r];
    PageFloats rounded;
    Floats change = {};
    KVPACK_UNROLL
    for (int i = 0; i < kPageVectors; i++) {
      const Floats exact = load<Floats>(row.scores + i * kLanes);
      rounded[i] = Floats((Uints(exact) + 0x8000) & 0xFFFF0000), change += rounded[i] - exact;
    }
    block.queries[r].total += change;
    for (int i = 0; i < kPageVectors; i += 2)
      store(row.slots + i * kLanes / 2, pack_bfloats(rounded[i], rounded[i + 1]));
  }
  const Fp8Decoder decoder(page.dtype);
  const Bytes orders[] = {load<Bytes>(kTokenPairs.sources[0]), load<Bytes>(kTokenPairs.sources[1])};
  const int64_t width = page.width;
  uintptr_t ahead = page.ahead;
  for (int channel = 0; channel < width; channel += kFp8Channels) {
    Floats sums[kRows][4] = {};
    const uint8_t* row = page.codes + channel;
    for (int64_t pair = 0; pair < kPageTokens / 2; pair++, row += 2 * width) {
      read_ahead<2 * kFp8Channels>(ahead);
      const Bytes even = load<Bytes>(row), odd = load<Bytes>(row + width);
      Uints values[4];
      KVPACK_UNROLL
      for (int half = 0; half < 2; half++) decoder.decode(look_up(even, odd, orders[half]), values + 2 * half);
      KVPACK_UNROLL
      for (int r = 0; r < kRows; r++) {
        const Uints weights = splat_bits(block.page_rows[r].slots[pair]);
        KVPACK_UNROLL
        for (int v = 0; v < 4; v++) dot_bfloats(sums[r][v], values[v], weights);
      }
    }
    KVPACK_UNROLL
    for (int j = 0; j < 4 * kRows; j++) {
      float* const sum = block.queries[j / 4].sum + channel + j % 4 * kLanes;
      store(sum, fma(sums[j / 4][j % 4], splat(page.scale), load<Floats>(sum)));
    }
  }
}

inline void read_fp8(bool keys, const Fp8Page& page, const Block& block, int rows) {
  using Stage = void (*)(const Fp8Page&, Block);
  static constexpr Stage kScore[kBlockRows] = {score_fp8<1>, score_fp8<2>, score_fp8<3>, score_fp8<4>};
  static constexpr Stage kSum[kBlockRows] = {sum_fp8<1>, sum_fp8<2>, sum_fp8<3>, sum_fp8<4>};
  (keys ? kScore : kSum)[rows - 1](page, block);
}

#endif

}  // namespace kvpack::KVPACK_ISA
