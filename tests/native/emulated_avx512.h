// AVX-512 on any processor, through SIMDe.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstring>

// Older releases of SIMDe lack these two. The kernels use them with a full mask only, so each is two 256-bit halves.
template <class Whole, class Half>
inline Whole join_halves(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

#undef _mm512_maskz_cvtph_ps
#define _mm512_maskz_cvtph_ps(mask, x) \
  join_halves<__m512>(_mm256_cvtph_ps(_mm256_castsi256_si128(x)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)))
#undef _mm512_maskz_cvtepu16_epi32
#define _mm512_maskz_cvtepu16_epi32(mask, x)                             \
  join_halves<__m512i>(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)), \
                       _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1)))

// Inlined into every unrolled loop, the emulation takes many minutes to compile.
#define KVPACK_UNROLL
