// NEON with the dot product extension.
#pragma once

#include <arm_neon.h>

namespace kvpack::KVPACK_ISA {
constexpr int kLanes = 4, kStrip = 8, kAccumulators = 16, kIntegerRows = 4;
constexpr bool kNarrowSums = false;
}  // namespace kvpack::KVPACK_ISA

#include "kernels/vector/types.h"

namespace kvpack::KVPACK_ISA {

KVPACK_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
KVPACK_INLINE Uints load_high_words(const void* from) { return vshll_n_u16(load<uint16x4_t>(from), 16); }
KVPACK_INLINE Words load_bytes(const void* from) { return Words(vmovl_s8(load<int8x8_t>(from))); }

KVPACK_INLINE Uints e2m1_levels(Uints codes) {
  return Uints(vqtbl1q_u8(load<uint8x16_t>(kE2M1Levels), uint8x16_t(codes)));
}
KVPACK_INLINE Floats at_least(float floor, Floats x) { return vmaxq_f32(vdupq_n_f32(floor), x); }

KVPACK_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
KVPACK_INLINE void widen_halves(Words halves, Floats* out) {
  out[0] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u16(halves)));
  out[1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(halves));
}

KVPACK_INLINE void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }

KVPACK_INLINE Uints pack_bytes(const Uints* four) {
  const auto pair = [&](int i) { return uint8x16_t(vuzp1q_u16(uint16x8_t(four[i]), uint16x8_t(four[i + 1]))); };
  return Uints(vuzp1q_u8(pair(0), pair(2)));
}

template <bool kSigned>
KVPACK_INLINE void dot_bytes(Uints& sum, Uints codes, Uints weights) {
  sum = kSigned ? Uints(vdotq_s32(int32x4_t(sum), int8x16_t(codes), int8x16_t(weights)))
                : Uints(vdotq_u32(sum, uint8x16_t(codes), uint8x16_t(weights)));
}

KVPACK_INLINE void dot_words(Uints& sum, Uints a, Uints b) {
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  sum += Uints(vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right)));
}

}  // namespace kvpack::KVPACK_ISA
