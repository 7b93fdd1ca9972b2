// From the words of kvpack/codecs/lanes.py to quads: four depths of one lane, with a code in each byte.
#pragma once

#include "warp.cuh"

// Narrow codes of odd quads stay above those of even ones, which saves a shift. The other operand makes up for it.
KVPACK_DEVICE constexpr int odd_quad_worth(int bits) { return bits <= 4 ? 1 << bits : 1; }

KVPACK_DEVICE constexpr int group_quads(int bits) { return bits == 6 ? 4 : bits % 2 ? 8 : 8 / bits; }
KVPACK_DEVICE constexpr int group_words(int bits) { return group_quads(bits) * bits / 8; }

// Of each byte, `count` bits from bit `from` on, moved to bit `to`.
KVPACK_DEVICE u32 field(u32 word, int from, int count, int to) {
  return (from >= to ? word >> (from - to) : word << (to - from)) & (((1u << count) - 1) << to) * 0x01010101u;
}

template <int kBits>
KVPACK_DEVICE u32 quad_of(const u32* words, int quad) {
  const int to = kBits <= 4 ? quad % 2 * kBits : 0;
  if constexpr (kBits == 3) {
    if (quad < 6) return field(words[quad / 2], to, 3, to);
    return field(words[quad - 6], 6, 2, to) | field(words[2], quad, 1, to + 2);
  } else if constexpr (kBits == 5) {
    if (quad < 5) return field(words[quad], 0, 5, 0);
    const u32 high = quad < 7 ? field(words[quad - 2], 5, 2, 3) : field(words[3], 7, 1, 3) | field(words[4], 7, 1, 4);
    return field(words[quad - 5], 5, 3, 0) | high;
  } else if constexpr (kBits == 6) {
    if (quad < 3) return field(words[quad], 0, 6, 0);
    return field(words[0], 6, 2, 0) | field(words[1], 6, 2, 2) | field(words[2], 6, 2, 4);
  } else {
    return field(words[0], quad * kBits, kBits, to);
  }
}

// This column's quarter of the depth, for four neighbouring lanes. It goes straight from memory to registers.
template <int kBits, int kDepth, int kLanes>
class Codes {
 public:
  static constexpr int kQuads = kDepth / 16;

  // The lanes begin at `row_lanes` * row + `more_lanes`. Kept apart, the second becomes a constant offset of the loads.
  KVPACK_DEVICE Codes(const u8* page, int row_lanes, int more_lanes) {
    const u8* first = page + u32(column() * kQuads / kGroupQuads * kGroupWords * kLanes + row_lanes * row()) * 4;
    KVPACK_FOR(word, kWords) {
      u32 four[4];
      load_words(four, first + (word * kLanes + more_lanes) * 4);
      KVPACK_FOR(lane, 4) words_[lane][word] = four[lane];
    }
  }

  KVPACK_DEVICE void unpack(int lane, u32 (&quads)[kQuads]) const {
    KVPACK_FOR(quad, kQuads) {
      quads[quad] = quad_of<kBits>(words_[lane] + quad / kGroupQuads * kGroupWords, quad % kGroupQuads);
      if constexpr (kQuads < kGroupQuads) {  // two columns share a group
        const u32 later = quad_of<kBits>(words_[lane], kQuads + quad);
        quads[quad] = column() % 2 ? later : quads[quad];
      }
    }
  }

 private:
  static constexpr int kGroupQuads = group_quads(kBits), kGroupWords = group_words(kBits);
  static constexpr int kWords = (kQuads + kGroupQuads - 1) / kGroupQuads * kGroupWords;

  u32 words_[4][kWords];
};
