// Vector types, as the compiler's own. An instruction set's header defines kLanes and kStrip, includes this, and adds:
//
//   kAccumulators    how many vectors a loop may accumulate in without spilling
//   kIntegerRows     how many query rows the integer stages are compiled for
//   kNarrowSums      whether byte dot products accumulate in 16 bits, and so have to be widened in time
//   fma              a * b + c
//   add_product      the same, onto an accumulator of an inner loop
//   load_high_words  kLanes 16-bit numbers, each in the high half of a lane
//   load_bytes       kStrip bytes, extended with their signs
//   e2m1_levels      looks each byte up in kE2M1Levels
//   at_least         the larger of a number and each lane, which stays NaN if it is
//   load_halves      kLanes float16 numbers as floats
//   widen_halves     kStrip float16 numbers as floats
//   pack_bytes       the lanes of four vectors, which are from 0 to 255, as bytes in order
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

// Twice the value of each E2M1 code, plus kE2M1Zero, once for each 16 bytes of the widest vector.
constexpr int kE2M1Zero = 12;
constexpr uint8_t kE2M1Levels[4][16] = {
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
};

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
