// AVX-512 with VNNI.
#pragma once

// The tests substitute an emulation, to run these kernels on any processor.
#ifndef KVPACK_AVX512_INTRINSICS
#define KVPACK_AVX512_INTRINSICS <immintrin.h>
#endif
#include KVPACK_AVX512_INTRINSICS

namespace kvpack::KVPACK_ISA {
constexpr int kLanes = 16, kStrip = 16, kAccumulators = 16, kIntegerRows = 4;
constexpr bool kNarrowSums = false;
}  // namespace kvpack::KVPACK_ISA

#include "kernels/vector/types.h"

namespace kvpack::KVPACK_ISA {

// The unmasked conversions make GCC 12 warn about an uninitialized variable in its own header.
constexpr uint16_t kAllLanes = 0xFFFF;

KVPACK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KVPACK_INLINE Words load_bytes(const void* from) { return Words(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
KVPACK_INLINE Floats load_halves(const void* from) { return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(from)); }
KVPACK_INLINE void widen_halves(Words halves, Floats* out) {
  out[0] = _mm512_maskz_cvtph_ps(kAllLanes, __m256i(halves));
}

KVPACK_INLINE Uints load_high_words(const void* from) {
  return Uints(_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(from))) << 16;
}

KVPACK_INLINE Uints e2m1_levels(Uints codes) {
  return Uints(_mm512_shuffle_epi8(load<__m512i>(kE2M1Levels), __m512i(codes)));
}

KVPACK_INLINE Floats at_least(float floor, Floats x) {
  return _mm512_maskz_max_ps(kAllLanes, _mm512_set1_ps(floor), x);
}

KVPACK_INLINE Uints pack_bytes(const Uints* four) {
  const __m512i low = _mm512_packs_epi32(__m512i(four[0]), __m512i(four[1]));
  const __m512i high = _mm512_packs_epi32(__m512i(four[2]), __m512i(four[3]));
  const Uints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Uints(_mm512_maskz_permutexvar_epi32(kAllLanes, __m512i(order), _mm512_packus_epi16(low, high)));
}

// The accumulating instructions are spelled out, because GCC otherwise copies the sums between registers in each round.
#ifdef __AVX512F__
#define KVPACK_ACCUMULATE(instruction, intrinsic, sum, a, b) asm(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define KVPACK_ACCUMULATE(instruction, intrinsic, sum, a, b) \
  sum = Uints(intrinsic(__m512i(sum), __m512i(a), __m512i(b)))
#endif

KVPACK_INLINE void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }

template <bool kSigned>
KVPACK_INLINE void dot_bytes(Uints& sum, Uints codes, Uints weights) {
  KVPACK_ACCUMULATE("vpdpbusd", _mm512_dpbusd_epi32, sum, kSigned ? codes : weights, kSigned ? weights : codes);
}

KVPACK_INLINE void dot_words(Uints& sum, Uints a, Uints b) {
  KVPACK_ACCUMULATE("vpdpwssd", _mm512_dpwssd_epi32, sum, a, b);
}

// These instructions are beyond the set, and may run only if has_fast_bfloat_dots(). As assembly they need no flags.
#ifdef __AVX512F__
#define KVPACK_BFLOAT_DOTS

// Only AMD's processors, because only on those has the gain over fused multiply-adds been measured.
KVPACK_INLINE bool has_fast_bfloat_dots() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
}

// Adds to each lane the dot product of its two pairs of bfloat16 numbers.
KVPACK_INLINE void dot_bfloats(Floats& sum, Uints a, Uints b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// Picks from 128 bytes by the low 7 bits of each index.
KVPACK_INLINE Bytes look_up(Bytes first, Bytes second, Bytes indices) {
  asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(first), "v"(second));
  return indices;
}
#endif

}  // namespace kvpack::KVPACK_ISA
