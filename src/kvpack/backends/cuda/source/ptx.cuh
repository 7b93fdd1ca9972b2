// Everything that is one instruction of the card. tests/cuda_backend/emulator has a twin of this file for the CPU.
#pragma once

#include "arguments.cuh"

#define KVPACK_DEVICE __device__ __forceinline__
#define KVPACK_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define KVPACK_UNROLL _Pragma("unroll")
#define KVPACK_ROLLED _Pragma("unroll 1")
// Keeps a seldom taken branch from being turned into instructions that always run.
#define KVPACK_SELDOM asm volatile("")

constexpr int kArchitecture = __CUDA_ARCH__ / 10;

template <class T>
KVPACK_DEVICE T shuffle(T x, int lane) {
  return __shfl_sync(~0u, x, lane);
}

template <class T>
KVPACK_DEVICE T shuffle_xor(T x, int mask) {
  return __shfl_xor_sync(~0u, x, mask);
}

KVPACK_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }
KVPACK_DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
KVPACK_DEVICE u32 as_bits(float x) { return __float_as_uint(x); }
KVPACK_DEVICE float log2_fast(float x) { return __log2f(x); }

KVPACK_DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KVPACK_DEVICE float inverse_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KVPACK_DEVICE float from_float16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Both need 16-byte alignment.
KVPACK_DEVICE void load_words(u32* four, const u8* address) {
  asm("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
      : "l"(address));
}

KVPACK_DEVICE void prefetch_to_l2(const u8* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

KVPACK_DEVICE void store_floats(float* address, const float* four) {
  *reinterpret_cast<float4*>(address) = make_float4(four[0], four[1], four[2], four[3]);
}

// In all of these the codes are unsigned bytes, and kSigned says what the other operand is.
#define KVPACK_BY_SIGN(instruction) \
  if constexpr (kSigned) {          \
    instruction("s");               \
  } else {                          \
    instruction("u");               \
  }

template <bool kSigned>
KVPACK_DEVICE void mma_16x8x32(int (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define KVPACK_MMA(sign)                                              \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8." sign       \
               "8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
               "{%0, %1, %2, %3};"                                    \
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  KVPACK_BY_SIGN(KVPACK_MMA)
#undef KVPACK_MMA
}

template <bool kSigned>
KVPACK_DEVICE void mma_8x8x16(int& c0, int& c1, u32 a, u32 b) {
#define KVPACK_MMA(sign)                                                                               \
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8." sign "8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
               : "+r"(c0), "+r"(c1)                                                                    \
               : "r"(a), "r"(b))
  KVPACK_BY_SIGN(KVPACK_MMA)
#undef KVPACK_MMA
}

// sum + four codes times four bytes
template <bool kSigned>
KVPACK_DEVICE int dot_bytes(u32 codes, u32 bytes, int sum) {
#define KVPACK_DOT(sign) asm("dp4a.u32." sign "32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(bytes))
  KVPACK_BY_SIGN(KVPACK_DOT)
#undef KVPACK_DOT
  return sum;
}

// sum + four codes times four 16-bit numbers
template <bool kSigned>
KVPACK_DEVICE int dot_shorts(u32 codes, u32 first_pair, u32 second_pair, int sum) {
#define KVPACK_DOT(sign)                                                                   \
  asm("dp2a.lo." sign "32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(first_pair), "r"(codes)); \
  asm("dp2a.hi." sign "32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(second_pair), "r"(codes))
  KVPACK_BY_SIGN(KVPACK_DOT)
#undef KVPACK_DOT
  return sum;
}
