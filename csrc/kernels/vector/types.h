// Vector types, as the compiler's own. An instruction set's header defines kLanes and kStrip, includes this, and adds:
//
//   kAccumulators    how many vectors a loop may accumulate in without spilling
//   kNarrowSums      whether byte dot products accumulate in 16 bits, and so have to be widened in time
//   fma              a * b + c
//   load_words       kLanes 16-bit numbers, extended with zeros
//   load_bytes       kStrip bytes, extended with their signs
//   load_nibbles     kStrip / 4 16-bit numbers, each repeated four times
//   widen_halves     kStrip float16 numbers as floats
//   dot_bytes        adds to each lane the dot product of its 4 codes (under 128) and 4 signed or unsigned weights.
//                    With kNarrowSums, each half of the lane gets two of the products, wrapping around.
//   dot_words        adds to each lane the dot product of its two pairs of signed 16-bit numbers
#pragma once

#include <cstdint>
#include <cstring>

#define KVPACK_INLINE inline __attribute__((always_inline))

namespace kvpack::KVPACK_ISA {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Uints = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ushorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// A strip is the run of channels that is decoded at once, as 16-bit numbers on their way to floats.
using Words = uint16_t __attribute__((vector_size(2 * kStrip)));
using SignedWords = int16_t __attribute__((vector_size(2 * kStrip)));
constexpr int kStripVectors = kStrip / kLanes;

template <class T>
KVPACK_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
KVPACK_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace kvpack::KVPACK_ISA
