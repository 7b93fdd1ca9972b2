// The one matrix product behind scores and sums: a few items of a page, each against all the rows of a group.
#pragma once

#include "latent/rows-inl.h"

namespace kvpack::KVPACK_ISA::latent {

// As many tokens, or channels, as there are registers for.
constexpr int kItems = kAccumulators / kGroupVectors;

// A matrix of 32-bit entries, each a float or a quad of codes. Items come in fours, because a transposed page does.
template <int kItemStride, int kFourStride, int kDepthStride>
struct Matrix {
  const void* entries;

  KVPACK_INLINE Matrix from(int item, int depth = 0) const {
    const int offset = item / 4 * kFourStride + item % 4 * kItemStride + depth * kDepthStride;
    return {static_cast<const char*>(entries) + 4 * int64_t{offset}};
  }
};

// `member` belongs to a group's first Rows. This is the same member of another.
template <class T>
KVPACK_INLINE const T* of_vector(const T* member, int vector) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(member) + vector * sizeof(Rows));
}

// `depth` is not zero.
template <Operand kOperand, int kCount, class Items, class Vector>
KVPACK_INLINE void add_products(Items items, const Vector* numbers, int depth, Vector (&sums)[kCount][kGroupVectors]) {
  constexpr int kHalves = kOperand == Operand::kWords ? 2 : 1;
  const Vector* const end = numbers + kHalves * depth;
  do {
    Vector row[kHalves][kGroupVectors];
    KVPACK_UNROLL
    for (int i = 0; i < kHalves * kGroupVectors; i++)
      row[i / kGroupVectors][i % kGroupVectors] = of_vector(numbers, i % kGroupVectors)[i / kGroupVectors];
    KVPACK_UNROLL
    for (int i = 0; i < kCount; i++) {
      const Uints entry = splat_bits(load<uint32_t>(items.from(i).entries));
      KVPACK_UNROLL
      for (int v = 0; v < kGroupVectors; v++) {
        if constexpr (kOperand == Operand::kFloats) {
          add_product(sums[i][v], Floats(entry), row[0][v]);
        } else if constexpr (kOperand == Operand::kWords) {
          dot_words(sums[i][v], Uints(Ushorts(entry) & 0xFF), row[0][v]);
          dot_words(sums[i][v], Uints(Ushorts(entry) >> 8), row[1][v]);
        } else {
          dot_bytes<kOperand == Operand::kSignedBytes>(sums[i][v], entry, row[0][v]);
        }
      }
    }
    items = items.from(0, 1);
  } while ((numbers += kHalves) < end);
}

// Calls take(item, vector, products) for the kCount items from `first` on.
template <int kCount, class Items, class Take>
KVPACK_INLINE void multiply_floats(Items items, int first, const Floats* numbers, int depth, const Take& take) {
  Floats sums[kCount][kGroupVectors] = {};
  add_products<Operand::kFloats>(items.from(first), numbers, depth, sums);
  KVPACK_UNROLL
  for (int i = 0; i < kCount * kGroupVectors; i++)
    take(first + i / kGroupVectors, i % kGroupVectors, sums[i / kGroupVectors][i % kGroupVectors]);
}

// The same for codes of `bits` bits. The products lack the factor `numbers.step`.
template <Operand kOperand, int kCount, class Items, int kDepth, class Take>
KVPACK_INLINE void multiply_codes(Items items, int first, const Rounded<kDepth>& numbers, int quads, int bits,
                                  const Take& take) {
  Uints sums[kCount][kGroupVectors];
  KVPACK_UNROLL
  for (int i = 0; i < kCount * kGroupVectors; i++)
    sums[i / kGroupVectors][i % kGroupVectors] = *of_vector(&numbers.start, i % kGroupVectors);
  if constexpr (kNarrowSums && kOperand != Operand::kWords) {
    // A run is as many quads as 16 bits can sum, with two products from each.
    const int run = (kOperand == Operand::kSignedBytes ? 128 : 64) >> bits;
    for (int quad = 0; quad < quads; quad += run) {
      Uints halves[kCount][kGroupVectors] = {};
      add_products<kOperand>(items.from(first, quad), numbers.quads + quad, min(run, quads - quad), halves);
      KVPACK_UNROLL
      for (int i = 0; i < kCount * kGroupVectors; i++) {
        const int item = i / kGroupVectors, v = i % kGroupVectors;
        dot_words(sums[item][v], halves[item][v], splat_bits(0x00010001));
      }
    }
  } else {
    add_products<kOperand>(items.from(first), numbers.quads, quads, sums);
  }
  KVPACK_UNROLL
  for (int i = 0; i < kCount * kGroupVectors; i++)
    take(first + i / kGroupVectors, i % kGroupVectors, to_floats(sums[i / kGroupVectors][i % kGroupVectors]));
}

}  // namespace kvpack::KVPACK_ISA::latent
