#pragma once

#include <immintrin.h>

namespace kvpack::KVPACK_ISA {
constexpr int kLanes = 8, kStrip = 16, kAccumulators = 8, kIntegerRows = 4;
constexpr bool kNarrowSums = true;
}  // namespace kvpack::KVPACK_ISA

#include "kernels/vector/types.h"

namespace kvpack::KVPACK_ISA {

KVPACK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
KVPACK_INLINE Uints load_high_words(const void* from) {
  const __m256i order =
      _mm256_setr_epi64x(0x0302808001008080, 0x0706808005048080, 0x0B0A808009088080, 0x0F0E80800D0C8080);
  return Uints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), order));
}
KVPACK_INLINE Words load_bytes(const void* from) { return Words(_mm256_cvtepi8_epi16(load<__m128i>(from))); }

KVPACK_INLINE Uints e2m1_levels(Uints codes) {
  return Uints(_mm256_shuffle_epi8(load<__m256i>(kE2M1Levels), __m256i(codes)));
}

KVPACK_INLINE Floats at_least(float floor, Floats x) { return _mm256_max_ps(_mm256_set1_ps(floor), x); }

KVPACK_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
KVPACK_INLINE void widen_halves(Words halves, Floats* out) {
  out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)));
  out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1));
}

KVPACK_INLINE Uints pack_bytes(const Uints* four) {
  const __m256i low = _mm256_packs_epi32(__m256i(four[0]), __m256i(four[1]));
  const __m256i high = _mm256_packs_epi32(__m256i(four[2]), __m256i(four[3]));
  return Uints(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// The accumulating instructions are spelled out. With only 16 registers, GCC otherwise regroups and copies the sums
// until some of them live on the stack.
KVPACK_INLINE void add_product(Floats& sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

template <bool kSigned>
KVPACK_INLINE void dot_bytes(Uints& sum, Uints codes, Uints weights) {
  Uints products;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
               : "+x"(sum), "=x"(products)
               : "x"(kSigned ? codes : weights), "x"(kSigned ? weights : codes));
}

KVPACK_INLINE void dot_words(Uints& sum, Uints a, Uints b) {
  Uints products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(a), "x"(b));
}

}  // namespace kvpack::KVPACK_ISA
