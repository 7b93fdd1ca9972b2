// Integer codes in the order of kvpack/codecs/lanes.py: packing them, and dot products straight from the packed bytes.
#pragma once

#include "kernels/weights-inl.h"

namespace kvpack::KVPACK_ISA {

constexpr uint32_t kEachByte = 0x01010101;

constexpr int group_words(int bits) { return bits == 5 ? 5 : bits % 3 == 0 ? 3 : 1; }
constexpr int group_quads(int bits) { return 8 * group_words(bits) / bits; }

// kLanes lanes of one group.
inline void pack_group(int bits, const Uints* quad, uint8_t* words, int word_stride) {
  const auto field = [&](int i, int first, int count, int to) {
    return (quad[i] >> first & ((1u << count) - 1) * kEachByte) << to;
  };
  for (int w = 0; w < group_words(bits); w++) {
    Uints word = {};
    if (bits == 6) {
      word = quad[w] | field(3, 2 * w, 2, 6);
    } else if (bits == 5) {
      word = quad[w] | (w < 3 ? field(5 + w, 0, 3, 5) : field(2 + w, 3, 2, 5) | field(7, w, 1, 7));
    } else if (bits == 3) {
      word =
          quad[2 * w] | quad[2 * w + 1] << 3 | (w < 2 ? field(6 + w, 0, 2, 6) : field(6, 2, 1, 6) | field(7, 2, 1, 7));
    } else {
      for (int i = 0; i < group_quads(bits); i++) word |= quad[i] << bits * i;
    }
    store(words + w * word_stride, word);
  }
}

// `quads` is [depth / 4][lanes], with a code in each byte.
inline void pack_codes(int bits, const uint32_t* quads, int depth, int lanes, uint8_t* out) {
  const int count = group_quads(bits), groups = depth / 4 / count;
  Uints group[8];
  for (int i = 0; i < groups; i++, quads += count * lanes, out += group_words(bits) * 4 * lanes) {
    for (int lane = 0; lane < lanes; lane += kLanes) {
      for (int quad = 0; quad < count; quad++) group[quad] = load<Uints>(quads + quad * lanes + lane);
      pack_group(bits, group, out + 4 * lane, 4 * lanes);
    }
  }
  for (int lane = 0; groups * count < depth / 4 && lane < lanes / 2; lane += kLanes) {
    for (int quad = 0; quad < 8; quad++)
      group[quad] = load<Uints>(quads + quad % 4 * lanes + quad / 4 * lanes / 2 + lane);
    pack_group(bits, group, out + 4 * lane, 2 * lanes);
  }
}

template <int kBits>
KVPACK_INLINE Uints unpack_quad(const uint8_t* words, int64_t stride, int quad) {
  const auto field = [&](int word, int shift, uint32_t mask) __attribute__((always_inline)) {
    return load<Uints>(words + word * stride) >> shift & mask * kEachByte;
  };
  if constexpr (kBits == 8) {
    return load<Uints>(words);
  } else if constexpr (kBits == 6) {
    return quad < 3 ? field(quad, 0, 63) : field(0, 6, 3) | field(1, 4, 12) | field(2, 2, 48);
  } else if constexpr (kBits == 5) {
    if (quad < 5) return field(quad, 0, 31);
    return field(quad - 5, 5, 7) | (quad < 7 ? field(quad - 2, 2, 24) : field(3, 4, 8) | field(4, 3, 16));
  } else if constexpr (kBits == 3) {
    return quad < 6 ? field(quad / 2, 3 * (quad % 2), 7) : field(quad - 6, 6, 3) | field(2, quad - 2, 4);
  } else {
    return field(0, kBits * quad, (1 << kBits) - 1);
  }
}

// The dot products ask for this many quarters of the next page's codes, and the softmax for the rest, so that memory is
// busy all the time.
constexpr int quarters_read_ahead(int bits, bool e2m1) { return bits == 8 || e2m1 ? 4 : 3; }

// The pages that the dot products prefetch, at the pace at which they read their own.
struct Ahead {
  uintptr_t far;   // from memory into the second-level cache
  uintptr_t near;  // and from there into the first. Asking memory for that at once is much slower.
};

// Dot products of kRows weight rows with kVectors vectors of lanes. The weights of consecutive rows are one Row apart.
template <class Row, int kBits, Weights kWeights, int kRows, int kVectors, bool kE2M1 = false>
struct LaneDots {
  static constexpr bool kWidens = kNarrowSums && kWeights != Weights::kWords;
  static constexpr int kRunQuads = (kWidens && kWeights == Weights::kSignedBytes ? run_channels(kBits) : kMaxWidth) / 4;
  static constexpr int kSlots = slots_per_quad(kWeights);
  // Sums of unsigned weights use all 16 bits by starting at the most negative number.
  static constexpr uint32_t kStart = kWidens && kWeights == Weights::kUnsignedBytes ? 0x80008000 : 0;
  static constexpr int kHalves = kWeights == Weights::kWords ? 2 : 1;

  Uints sums[kRows][kVectors] = {};

  // `quads` is not zero.
  KVPACK_INLINE void add(const uint8_t* codes, int64_t stride, const uint32_t* slots, int quads, Ahead& ahead) {
    const auto add_run = [&](int count) __attribute__((always_inline)) {
      Uints run[kRows][kVectors];
      begin(run);
      const uint32_t* const end = slots + kSlots * count;
      do {
        constexpr int kQuarter = group_words(kBits) * kVectors * kLanes;
        read_ahead<kQuarter * quarters_read_ahead(kBits, kE2M1)>(ahead.far);
        if (kBits < 8) read_ahead<4 * kQuarter, kFirstLevel>(ahead.near);
        add_quads<0, group_quads(kBits)>(run, codes, stride, slots);
        codes += group_words(kBits) * stride;
        slots += kSlots * group_quads(kBits);
      } while (slots < end);
      finish(run);
    };
    // The first run stands apart, so that `sums` takes no registers while it lasts. It is mostly the only one.
    add_run(min(quads, kRunQuads));
    while (kRunQuads < kMaxWidth / 4 && (quads -= kRunQuads) > 0) add_run(min(quads, kRunQuads));
  }

  // The last 16 channels of 3-bit or 5-bit keys, for the tokens from `token` on.
  KVPACK_INLINE void add_folded(const uint8_t* codes, int token, const uint32_t* slots) {
    constexpr int kHalf = kPageTokens / 2;
    KVPACK_UNROLL
    for (int v = 0; v < kVectors; v++, token += kLanes) {
      LaneDots<Row, kBits, kWeights, kRows, 1> one;
      Uints run[kRows][1];
      one.begin(run);
      if (token < kHalf) one.template add_quads<0, 4>(run, codes + 4 * token, 4 * kHalf, slots);
      if (token >= kHalf) one.template add_quads<4, 4>(run, codes + 4 * (token - kHalf), 4 * kHalf, slots);
      one.finish(run);
      KVPACK_UNROLL
      for (int r = 0; r < kRows; r++) sums[r][v] += one.sums[r][0];
    }
  }

  KVPACK_INLINE void begin(Uints (&run)[kRows][kVectors]) {
    KVPACK_UNROLL
    for (int i = 0; i < kRows * kVectors; i++)
      run[i / kVectors][i % kVectors] = kWidens ? splat_bits(kStart) : sums[i / kVectors][i % kVectors];
  }

  template <int kFirst, int kCount>
  KVPACK_INLINE void add_quads(Uints (&run)[kRows][kVectors], const uint8_t* codes, int64_t stride,
                               const uint32_t* slots) {
    KVPACK_UNROLL
    for (int quad = 0; quad < kCount; quad++) {
      Uints code[kVectors];
      KVPACK_UNROLL
      for (int v = 0; v < kVectors; v++) {
        code[v] = unpack_quad<kBits>(codes + 4 * kLanes * v, stride, kFirst + quad);
        if (kE2M1) code[v] = e2m1_levels(code[v]);
      }
      KVPACK_UNROLL
      for (int half = 0; half < kHalves; half++) {
        KVPACK_UNROLL
        for (int r = 0; r < kRows; r++) {
          const Uints weights =
              splat_bits(load<uint32_t>(reinterpret_cast<const char*>(slots + kSlots * quad + half) + r * sizeof(Row)));
          KVPACK_UNROLL
          for (int v = 0; v < kVectors; v++) {
            if constexpr (kWeights == Weights::kWords) {
              dot_words(run[r][v], Uints(half ? Ushorts(code[v]) >> 8 : Ushorts(code[v]) & 0xFF), weights);
            } else {
              dot_bytes<kWeights == Weights::kSignedBytes>(run[r][v], code[v], weights);
            }
          }
        }
      }
    }
  }

  KVPACK_INLINE void finish(const Uints (&run)[kRows][kVectors]) {
    KVPACK_UNROLL
    for (int i = 0; i < kRows * kVectors; i++) {
      Uints& sum = sums[i / kVectors][i % kVectors];
      const Uints part = run[i / kVectors][i % kVectors];
      if (kWidens) dot_words(sum, part, splat_bits(0x00010001));
      if (!kWidens) sum = part;
    }
  }

  // What `sums` lacks after a page's tokens, because the run's two halves started below zero.
  static constexpr float kMissing = kStart ? 0x1p16f : 0;
};

}  // namespace kvpack::KVPACK_ISA
