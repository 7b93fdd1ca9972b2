// Vector arithmetic that is the same on every instruction set.
//
// The kernels use no function of the standard library that is defined in a header: the linker would keep one copy of
// it for all instruction sets, and that copy might not run here.
#pragma once

#include <type_traits>
#include <utility>

#include "call.h"
#include KVPACK_VECTOR_HEADER

// Arrays of accumulators only stay in registers if the loops over them are gone.
#ifndef KVPACK_UNROLL
#define KVPACK_UNROLL _Pragma("GCC unroll 16")
#endif
// A stage needs all the registers, which it would have to share with a caller that took it in.
#define KVPACK_STAGE __attribute__((noinline))

namespace kvpack::KVPACK_ISA {

constexpr int kPageVectors = kPageTokens / kLanes;
constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf("");
constexpr float kLog2E = 1.44269504f;
// Adding this rounds a small number to the nearest integer, which is then in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4B400000;

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Both return `b` if either is NaN.
template <class T>
KVPACK_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
KVPACK_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

KVPACK_INLINE Floats splat(float x) { return x - Floats{}; }
KVPACK_INLINE Uints splat_bits(uint32_t x) { return x + Uints{}; }
KVPACK_INLINE Floats abs(Floats x) { return Floats(Uints(x) & 0x7FFFFFFF); }
KVPACK_INLINE Floats to_floats(Uints x) { return __builtin_convertvector(Ints(x), Floats); }
KVPACK_INLINE Uints truncate(Floats x) { return Uints(__builtin_convertvector(x, Ints)); }
KVPACK_INLINE Floats nearest(Floats x) { return x + kRounder - kRounder; }
KVPACK_INLINE Floats finite_or_zero(Floats x) { return abs(x) < kInfinity ? x : Floats{}; }
// Numbers that wait for the end of an inner loop would otherwise take its registers.
template <class Array>
KVPACK_INLINE void keep_in_memory(Array& array) {
  asm("" : "+m"(array));
}

enum CacheLevel { kSecondLevel = 2, kFirstLevel = 3 };  // as __builtin_prefetch numbers them

template <CacheLevel kLevel = kSecondLevel>
KVPACK_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLevel);
}

// What lies `beyond` need not exist.
KVPACK_INLINE void prefetch_bytes(const uint8_t* first, int count, int64_t beyond = 0) {
  for (int at = 0; at < count; at += 64) prefetch(uintptr_t(first) + beyond + at);
}

// Called for each kBytes that are read of one page, this asks memory for the next page at the same pace.
template <int kBytes, CacheLevel kLevel = kSecondLevel>
KVPACK_INLINE void read_ahead(uintptr_t& ahead) {
  for (int at = 0; at < kBytes; at += 64) prefetch<kLevel>(ahead + at);
  ahead += kBytes;
}

template <class Pattern, class Vector, int... kIndex>
KVPACK_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kIndex...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, Pattern::source(kIndex)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){Pattern::source(kIndex)...});
#endif
}

// Element i of the result is element Pattern::source(i) of a and b laid end to end.
template <class Pattern, class Vector>
KVPACK_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int kDistance>
struct Swap {
  static constexpr int source(int i) { return i ^ kDistance; }
};

template <int... kIndex>
constexpr Ints count_up(std::integer_sequence<int, kIndex...>) {
  return Ints{kIndex...};
}
constexpr Ints kLaneIndex = count_up(std::make_integer_sequence<int, kLanes>{});

// Which of the tokens in vector `i` of a page lie in `range`.
KVPACK_INLINE Ints lanes_within(int i, Range range) {
  const Ints token = kLaneIndex + i * kLanes;
  return (token >= range.first) & (token < range.last);
}

// Both leave the result in every lane.
template <int kDistance = kLanes / 2, class Vector>
KVPACK_INLINE Vector sum_lanes(Vector x) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    return sum_lanes<kDistance / 2>(x + shuffle<Swap<kDistance>>(x, x));
  }
}

template <int kDistance = kLanes / 2, class Vector>
KVPACK_INLINE Vector max_lanes(Vector x) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    return max_lanes<kDistance / 2>(max(x, shuffle<Swap<kDistance>>(x, x)));
  }
}

// The larger magnitude. Comparing bits makes NaN the largest of all, so it is never lost.
KVPACK_INLINE Uints max_magnitude(Uints bits, Floats x) { return max(bits, Uints(abs(x))); }

template <int kDistance, bool kCrossed>
struct Interleave {
  static constexpr int source(int i) { return (kCrossed ? i ^ kDistance : i) + (i & kDistance ? kLanes : 0); }
};

// Lane i combines those lanes of vectors[i % kCount] that are in the same group of kCount lanes as itself. The vectors
// may themselves be such results, of kDone vectors each.
template <int kCount, int kDone = 1, class Vector, class Combine>
KVPACK_INLINE Vector combine_each(const Vector* vectors, const Combine& combine) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = kCount / 2, kDistance = kHalf * kDone;
    const Vector a = combine_each<kHalf, kDone>(vectors, combine);
    const Vector b = combine_each<kHalf, kDone>(vectors + kHalf, combine);
    return combine(shuffle<Interleave<kDistance, false>>(a, b), shuffle<Interleave<kDistance, true>>(a, b));
  }
}

struct Add {
  template <class Vector>
  KVPACK_INLINE Vector operator()(Vector a, Vector b) const {
    return a + b;
  }
};

struct Larger {
  template <class Vector>
  KVPACK_INLINE Vector operator()(Vector a, Vector b) const {
    return max(a, b);
  }
};

// Lane r combines all lanes of rows[r], for up to 4 rows: a third of the work of reducing each on its own.
template <int kRows, class Vector, class Combine>
KVPACK_INLINE Vector reduce_rows(const Vector (&rows)[kRows], const Combine& combine) {
  const Vector four[] = {rows[0], rows[1 % kRows], rows[2 % kRows], rows[3 % kRows]};
  Vector x = combine_each<4>(four, combine);
  if constexpr (kLanes > 4) x = combine(x, shuffle<Swap<4 % kLanes>>(x, x));
  if constexpr (kLanes > 8) x = combine(x, shuffle<Swap<8 % kLanes>>(x, x));
  return x;
}

// A number for each of up to 4 rows.
using Four = float __attribute__((vector_size(16)));
KVPACK_INLINE Four first_four(Floats x) { return load<Four>(&x); }

// 2^x for x < 64, to 2e-7 or, if not precise, 8e-5. Below 2^-63 it is exactly zero, so slow subnormals never arise.
template <bool kPrecise = true>
KVPACK_INLINE Floats exp2(Floats x) {
  constexpr float kTaylor[] = {
      1, 6.93147181e-1f, 2.40226507e-1f, 5.55041087e-2f, 9.61812911e-3f, 1.33335581e-3f, 1.54035304e-4f};
  constexpr float kCubic[] = {0.99992807f, 0.69326099f, 0.24261112f, 0.05517167f};
  constexpr int kDegree = kPrecise ? 6 : 3;
  const auto coefficient = [&](int i) { return splat((kPrecise ? kTaylor : kCubic)[i] * 0x1p63f); };
  x = at_least(-64, x);
  const Floats rounded = x + (kRounder + 64), fraction = x - (rounded - (kRounder + 64));
  Floats series = coefficient(kDegree);
  KVPACK_UNROLL
  for (int i = kDegree - 1; i >= 0; i--) series = fma(series, fraction, coefficient(i));
  return series * Floats(Uints(rounded) << 23);
}

KVPACK_INLINE Floats tanh(Floats x) {
  const Floats decay = exp2(abs(x) * (-2 * kLog2E));
  return Floats(Uints((1 - decay) / (1 + decay)) | (Uints(x) & 0x80000000));
}

}  // namespace kvpack::KVPACK_ISA
