// The CPU's twin of the kernel's ptx.cuh, after the PTX manual. It is the only file of the kernel that is replaced.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "arguments.cuh"
#include "fragments.h"  // written by the tests, from CUTLASS's layouts
#include "warp.h"

#define KVPACK_DEVICE inline
#define KVPACK_KERNEL(threads, blocks) void
#define KVPACK_UNROLL
#define KVPACK_ROLLED
#define KVPACK_SELDOM
#define COLLECTIVE __attribute__((noinline))
#define EXCHANGE(...) emulator::warp.exchange({__VA_ARGS__}, __builtin_return_address(0))

using std::max, std::min;

constexpr int kArchitecture = KVPACK_ARCHITECTURE;

struct Dimensions {
  u32 x, y, z;
};

inline Dimensions gridDim, blockDim, blockIdx;
inline u32 warp_index;
#define threadIdx (Dimensions{warp_index * 32 + emulator::warp.lane(), 0, 0})

template <class T>
COLLECTIVE T shuffle(T x, int lane) {
  return std::bit_cast<T>(EXCHANGE(std::bit_cast<u32>(x))[lane][0]);
}

template <class T>
COLLECTIVE T shuffle_xor(T x, int mask) {
  return std::bit_cast<T>(EXCHANGE(std::bit_cast<u32>(x))[emulator::warp.lane() ^ mask][0]);
}

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= u8((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
  return result;
}

inline float as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 as_bits(float x) { return std::bit_cast<u32>(x); }
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0 * x : x; }
inline float log2_fast(float x) { return std::log2(x); }
inline float exp2_fast(float x) { return flushed(std::exp2(x)); }
inline float inverse_fast(float x) { return flushed(1 / flushed(x)); }
inline float from_float16(u16 bits) { return std::bit_cast<_Float16>(bits); }

inline void move_vector(void* to, const void* from, const void* in_memory) {
  if (reinterpret_cast<uintptr_t>(in_memory) % 16) emulator::fault("misaligned address");
  std::memcpy(to, from, 16);
}

inline void load_words(u32* four, const u8* address) { move_vector(four, address, address); }
inline void prefetch_to_l2(const u8* address) { [[maybe_unused]] const volatile u8 in_bounds = *address; }
inline void store_floats(float* address, const float* four) { move_vector(address, four, address); }

template <bool kSigned>
int byte_of(const u32* words, int index) {
  const u8 byte = words[index / 4] >> index % 4 * 8;
  return kSigned ? int8_t(byte) : byte;
}

// A layout gives, for each thread and each of its numbers, the place in a column-major matrix: A is M x K, B is N x K
// and C is M x N. Each thread has posted its registers of A, and then those of B.
template <class Layout, bool kSigned>
void multiply_fragments(const emulator::AllRegisters& posted, int* c) {
  constexpr int kM = Layout::kM, kN = Layout::kN, kK = Layout::kK, kOwnA = kM * kK / 32, kOwnB = kN * kK / 32;
  static int a[kM * kK], b[kN * kK];
  for (int lane = 0; lane < 32 && emulator::warp.lane() == 0; lane++) {  // lane 0 always goes on first
    for (int i = 0; i < kOwnA; i++) a[Layout::kA[lane][i]] = byte_of<false>(posted[lane].data(), i);
    for (int i = 0; i < kOwnB; i++) b[Layout::kB[lane][i]] = byte_of<kSigned>(posted[lane].data(), kOwnA + i);
  }
  for (int i = 0; i < kM * kN / 32; i++) {
    const int place = Layout::kC[emulator::warp.lane()][i];
    for (int k = 0; k < kK; k++) c[i] += a[place % kM + k * kM] * b[place / kM + k * kN];
  }
}

template <bool kSigned>
COLLECTIVE void mma_16x8x32(int (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  multiply_fragments<Layout16x8x32, kSigned>(EXCHANGE(a[0], a[1], a[2], a[3], b[0], b[1]), c);
}

template <bool kSigned>
COLLECTIVE void mma_8x8x16(int& c0, int& c1, u32 a, u32 b) {
  int c[2] = {c0, c1};
  multiply_fragments<Layout8x8x16, kSigned>(EXCHANGE(a, b), c);
  c0 = c[0], c1 = c[1];
}

template <bool kSigned>
int dot_bytes(u32 codes, u32 bytes, int sum) {
  for (int i = 0; i < 4; i++) sum += byte_of<false>(&codes, i) * byte_of<kSigned>(&bytes, i);
  return sum;
}

template <bool kSigned>
int dot_shorts(u32 codes, u32 first_pair, u32 second_pair, int sum) {
  for (int i = 0; i < 4; i++) {
    const u16 number = (i < 2 ? first_pair : second_pair) >> i % 2 * 16;
    sum += byte_of<false>(&codes, i) * (kSigned ? int16_t(number) : number);
  }
  return sum;
}
