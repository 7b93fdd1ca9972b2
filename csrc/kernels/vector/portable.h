// No intrinsics: the compiler maps these onto whatever a little-endian processor has.
#pragma once

namespace kvpack::KVPACK_ISA {
constexpr int kLanes = 4, kStrip = 8, kAccumulators = 8;
// The products outweigh the unpacking that more rows would share, and those stages are slow to compile.
constexpr int kIntegerRows = 1;
constexpr bool kNarrowSums = true;
}  // namespace kvpack::KVPACK_ISA

#include "kernels/vector/types.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The page layouts are little-endian.");

namespace kvpack::KVPACK_ISA {

KVPACK_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

KVPACK_INLINE Uints load_high_words(const void* from) {
  using Four = uint16_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load<Four>(from), Uints) << 16;
}

KVPACK_INLINE Words load_bytes(const void* from) {
  using Eight = int8_t __attribute__((vector_size(8)));
  return Words(__builtin_convertvector(load<Eight>(from), SignedWords));
}

KVPACK_INLINE Uints e2m1_levels(Uints codes) {
  using SignedBytes = int8_t __attribute__((vector_size(4 * kLanes)));
  const SignedBytes code = SignedBytes(codes), index = code & 7, negative = code > 7;
  const SignedBytes magnitude = index + ((index > 4) & (index - 4)) + ((index > 6) & 2);
  return Uints((magnitude ^ negative) - negative + kE2M1Zero);
}

KVPACK_INLINE Floats at_least(float floor, Floats x) { return floor > x ? floor - Floats{} : x; }

KVPACK_INLINE Floats load_halves(const void* from) {
  const Uints half = load_high_words(from) >> 16;
  const Ints magnitude = Ints(half & 0x7FFF);
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7C00) & (112 << 23));
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return Floats(Uints(magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

KVPACK_INLINE void widen_halves(Words halves, Floats* out) {
  for (int i = 0; i < kStripVectors; i++) out[i] = load_halves(reinterpret_cast<const char*>(&halves) + 2 * kLanes * i);
}

KVPACK_INLINE void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }

KVPACK_INLINE Uints pack_bytes(const Uints* four) {
  using Sixteen = uint32_t __attribute__((vector_size(64)));
  return Uints(__builtin_convertvector(load<Sixteen>(four), Bytes));
}

template <bool kSigned>
KVPACK_INLINE void dot_bytes(Uints& sum, Uints codes, Uints weights) {
  const Words code = Words(codes), weight = Words(weights);
  const Words even = kSigned ? Words(SignedWords(weight << 8) >> 8) : weight & 0xFF;
  const Words odd = kSigned ? Words(SignedWords(weight) >> 8) : weight >> 8;
  sum = Uints(Words(sum) + (code & 0xFF) * even + (code >> 8) * odd);
}

KVPACK_INLINE void dot_words(Uints& sum, Uints a, Uints b) {
  sum += Uints((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) + Uints((Ints(a) >> 16) * (Ints(b) >> 16));
}

}  // namespace kvpack::KVPACK_ISA
