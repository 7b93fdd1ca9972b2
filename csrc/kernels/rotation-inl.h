// The rotation of kvpack/codecs/rotation.py, in place on one row.
#pragma once

#include "kernels/math-inl.h"

namespace kvpack::KVPACK_ISA {

// The sign bits of each 64 channels are the next power of this number.
constexpr uint64_t kSignSeed = 0x9E3779B97F4A7C15;

template <int kDistance = 1>
KVPACK_INLINE Floats hadamard_within(Floats x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const Floats signs = (kLaneIndex & kDistance) != 0 ? splat(-1) : splat(1);
    return hadamard_within<2 * kDistance>(fma(x, signs, shuffle<Swap<kDistance>>(x, x)));
  }
}

inline void hadamard(float* row, int width) {
  const int block = width & -width;
  const float norm = 1 / __builtin_sqrtf(block);
  for (int c = 0; c < width; c += kLanes) store(row + c, hadamard_within(load<Floats>(row + c) * norm));
  for (int distance = kLanes; distance < block; distance *= 2) {
    for (int c = 0; c < width; c += kLanes) {
      if (c & distance) continue;
      const Floats a = load<Floats>(row + c), b = load<Floats>(row + c + distance);
      store(row + c, a + b);
      store(row + c + distance, a - b);
    }
  }
}

inline void flip_signs(float* row, int width) {
  uint64_t bits = 1;
  for (int c = 0; c < width; c += kLanes) {
    if (c % 64 == 0) bits *= kSignSeed;
    const Ints flipped = (Ints(splat_bits(bits >> c % 64)) & (1 << kLaneIndex)) != 0;
    store(row + c, load<Uints>(row + c) ^ (Uints(flipped) << 31));
  }
}

inline void rotate(float* row, int width) {
  flip_signs(row, width);
  hadamard(row, width);
}

inline void unrotate(float* row, int width) {
  hadamard(row, width);
  flip_signs(row, width);
}

}  // namespace kvpack::KVPACK_ISA
