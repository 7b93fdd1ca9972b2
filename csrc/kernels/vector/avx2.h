#pragma once

#include <immintrin.h>

namespace kvpack::KVPACK_ISA {
constexpr int kLanes = 8, kStrip = 16, kAccumulators = 8;
constexpr bool kNarrowSums = true;
}  // namespace kvpack::KVPACK_ISA

#include "kernels/vector/types.h"

namespace kvpack::KVPACK_ISA {

KVPACK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
KVPACK_INLINE Uints load_words(const void* from) { return Uints(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
KVPACK_INLINE Words load_bytes(const void* from) { return Words(_mm256_cvtepi8_epi16(load<__m128i>(from))); }

KVPACK_INLINE Words load_nibbles(const void* from) {
  const __m256i order =
      _mm256_setr_epi64x(0x0100010001000100, 0x0302030203020302, 0x0504050405040504, 0x0706070607060706);
  return Words(_mm256_shuffle_epi8(_mm256_set1_epi64x(load<int64_t>(from)), order));
}

KVPACK_INLINE void widen_halves(Words halves, Floats* out) {
  out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)));
  out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1));
}

// The compiler would regroup a chain of additions into a tree, which needs more registers than there are.
KVPACK_INLINE Uints in_order(__m256i sum) {
  asm("" : "+x"(sum));
  return Uints(sum);
}

template <bool kSigned>
KVPACK_INLINE Uints dot_bytes(Uints sum, Uints codes, Uints weights) {
  const __m256i products = kSigned ? _mm256_maddubs_epi16(__m256i(codes), __m256i(weights))
                                   : _mm256_maddubs_epi16(__m256i(weights), __m256i(codes));
  return in_order(_mm256_add_epi16(__m256i(sum), products));
}

KVPACK_INLINE Uints dot_words(Uints sum, Uints a, Uints b) {
  return in_order(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(a), __m256i(b))));
}

}  // namespace kvpack::KVPACK_ISA
