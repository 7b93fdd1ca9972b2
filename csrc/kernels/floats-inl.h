// Conversions between float32 and the float formats of kvpack/codecs/floats.py, in registers.
#pragma once

#include "kernels/math-inl.h"

namespace kvpack::KVPACK_ISA {

// e4m3 is widened by moving its bits into a float16, which leaves it too small by this factor.
constexpr float kE4M3Factor = 0x1p8f;

// kStrip numbers of an FP8 type, as float16.
template <Dtype kDtype>
KVPACK_INLINE Words load_as_halves(const uint8_t* at) {
  static_assert(kDtype == Dtype::kFp8E4M3 || kDtype == Dtype::kFp8E5M2);
  if constexpr (kDtype == Dtype::kFp8E5M2) return load_bytes(at) << 8;
  // Bit 14 is a second copy of the sign. It is cleared, unless a carry from the NaN code reaches it.
  const Words bits = load_bytes(at) << 7;
  return bits ^ ((bits + 0x80) & 0x4000);
}

// The kStrip channels of a row that start at `channel`, without any scale.
template <Dtype kDtype>
KVPACK_INLINE void load_strip(const uint8_t* row, int channel, Floats* out) {
  const uint8_t* at = row + channel * (bits_of(kDtype) / 8);
  if constexpr (kDtype == Dtype::kFloat32) {
    for (int i = 0; i < kStripVectors; i++) out[i] = load<Floats>(at + 4 * kLanes * i);
  } else if constexpr (kDtype == Dtype::kBFloat16) {
    for (int i = 0; i < kStripVectors; i++) out[i] = Floats(load_high_words(at + 2 * kLanes * i));
  } else if constexpr (kDtype == Dtype::kFloat16) {
    for (int i = 0; i < kStripVectors; i++) out[i] = load_halves(at + 2 * kLanes * i);
  } else {
    widen_halves(load_as_halves<kDtype>(at), out);
  }
}

template <Dtype kDtype>
inline void load_row_as(const uint8_t* row, int width, float* out) {
  for (int c = 0; c < width; c += kStrip) {
    Floats strip[kStripVectors];
    load_strip<kDtype>(row, c, strip);
    for (int i = 0; i < kStripVectors; i++) store(out + c + i * kLanes, strip[i]);
  }
}

// `type` is that of a tensor.
inline void load_row(Dtype type, const uint8_t* row, int width, float* out) {
  if (type == Dtype::kFloat32) load_row_as<Dtype::kFloat32>(row, width, out);
  if (type == Dtype::kFloat16) load_row_as<Dtype::kFloat16>(row, width, out);
  if (type == Dtype::kBFloat16) load_row_as<Dtype::kBFloat16>(row, width, out);
}

// The code of the nearest number, ties to even, of a float type that saturates at `largest`.
template <int kExponent, int kMantissa>
KVPACK_INLINE Uints round_to_minifloat(Floats x, float largest, uint32_t nan_code) {
  constexpr int kBias = (1 << (kExponent - 1)) - 1, kDropped = 23 - kMantissa;
  const Floats magnitude = min(abs(x), splat(largest));
  const Uints rebiased = Uints(magnitude) - ((127 - kBias) << 23);
  const Uints normal = (rebiased + ((1 << (kDropped - 1)) - 1) + (rebiased >> kDropped & 1)) >> kDropped;
  // The last bit of this number is worth one subnormal step, so the addition does the rounding.
  const Uints rounder = splat_bits((128 - kBias + kDropped) << 23);
  const Uints subnormal = Uints(magnitude + Floats(rounder)) - rounder;
  const Uints code = Ints(magnitude) < ((128 - kBias) << 23) ? subnormal : normal;
  return (x == x ? code : splat_bits(nan_code)) | Uints(x) >> 31 << (kExponent + kMantissa);
}

KVPACK_INLINE Uints round_to_e4m3(Floats x) { return round_to_minifloat<4, 3>(x, 448, 0x7F); }

KVPACK_INLINE Uints round_to_bfloat16(Floats x) {
  const Uints bits = Uints(x);
  return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : splat_bits(0x7FC0);
}

template <class Code>
KVPACK_INLINE void store_codes(uint8_t* row, int channel, Uints codes) {
  for (int lane = 0; lane < kLanes; lane++) store(row + (channel + lane) * sizeof(Code), Code(codes[lane]));
}

// Only FP8 has a scale.
inline void store_row(Dtype dtype, const float* numbers, int width, float scale, uint8_t* row) {
  for (int c = 0; c < width; c += kLanes) {
    const Floats x = load<Floats>(numbers + c);
    if (dtype == Dtype::kFloat32) store(row + 4 * c, x);
    if (dtype == Dtype::kFloat16) store_codes<uint16_t>(row, c, round_to_minifloat<5, 10>(x, 65504, 0x7E00));
    if (dtype == Dtype::kBFloat16) store_codes<uint16_t>(row, c, round_to_bfloat16(x));
    if (dtype == Dtype::kFp8E4M3) store_codes<uint8_t>(row, c, round_to_e4m3(x / scale));
    if (dtype == Dtype::kFp8E5M2) store_codes<uint8_t>(row, c, round_to_minifloat<5, 2>(x / scale, 57344, 0x7F));
  }
}

}  // namespace kvpack::KVPACK_ISA
