// AVX-512 with VNNI.
#pragma once

// The tests substitute an emulation, to run these kernels on any processor.
#ifndef KVPACK_AVX512_INTRINSICS
#define KVPACK_AVX512_INTRINSICS <immintrin.h>
#endif
#include KVPACK_AVX512_INTRINSICS

namespace kvpack::KVPACK_ISA {
constexpr int kLanes = 16, kStrip = 16, kAccumulators = 16;
constexpr bool kNarrowSums = false;
}  // namespace kvpack::KVPACK_ISA

#include "kernels/vector/types.h"

namespace kvpack::KVPACK_ISA {

// The unmasked conversions make GCC 12 warn about an uninitialized variable in its own header.
constexpr uint16_t kAllLanes = 0xFFFF;

KVPACK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KVPACK_INLINE Words load_bytes(const void* from) { return Words(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
KVPACK_INLINE void widen_halves(Words halves, Floats* out) {
  out[0] = _mm512_maskz_cvtph_ps(kAllLanes, __m256i(halves));
}

KVPACK_INLINE Uints load_words(const void* from) {
  return Uints(_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(from)));
}

KVPACK_INLINE Words load_nibbles(const void* from) {
  const __m256i order =
      _mm256_setr_epi64x(0x0100010001000100, 0x0302030203020302, 0x0504050405040504, 0x0706070607060706);
  return Words(_mm256_shuffle_epi8(_mm256_set1_epi64x(load<int64_t>(from)), order));
}

template <bool kSigned>
KVPACK_INLINE Uints dot_bytes(Uints sum, Uints codes, Uints weights) {
  return Uints(kSigned ? _mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(weights))
                       : _mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(codes)));
}

KVPACK_INLINE Uints dot_words(Uints sum, Uints a, Uints b) {
  return Uints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

}  // namespace kvpack::KVPACK_ISA
