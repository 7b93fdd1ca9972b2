// The other operand of the codes: four queries or their softmax weights, as integers of up to 16 bits.
//
// Each kind is built from `numbers`, the low halves of which are this column's query in this row's eighth of the depth.
// `multiply` takes the quads of two lanes, and gives each lane's sum over the whole depth for this column's query.
#pragma once

#include "warp.cuh"

// The thread that has a quad of this column's quarter of the depth, for some query.
template <int kQuads>
KVPACK_DEVICE int holder_of(int quad, int query) {
  return (2 * column() + quad / (kQuads / 2)) * kQueries + query;
}

// From Turing on. The instruction's 8 columns are the high and the low bytes of the four queries.
template <int kQuads, bool kSigned>
class TensorCoreOperand {
 public:
  static constexpr int kLargest = kSigned ? 127 * 256 : 65535;

  KVPACK_DEVICE explicit TensorCoreOperand(const u32 (&numbers)[2 * kQuads]) {
    u32 pairs[kQuads];
    // Both bytes of a signed number count as signed, so a negative low byte borrows from the high one.
    const auto split = [](u32 number) { return kSigned ? (number + 0x80) ^ 0x80 : number; };
    KVPACK_FOR(i, kQuads) pairs[i] = permute_bytes(split(numbers[2 * i]), split(numbers[2 * i + 1]), 0x5410);
    KVPACK_FOR(quad, kQuads) {
      const int holder = holder_of<kQuads>(quad, row() / 2), first = 2 * quad % kQuads;
      const u32 selector = row() % 2 ? 0x6420 : 0x7531;
      bytes_[quad] = permute_bytes(shuffle(pairs[first], holder), shuffle(pairs[first + 1], holder), selector);
    }
  }

  KVPACK_DEVICE void multiply(const u32 (&one)[kQuads], const u32 (&other)[kQuads], int (&sums)[2]) const {
    int c[4] = {};
    if constexpr (kArchitecture >= 80) {
      KVPACK_FOR(i, kQuads / 2) {
        const u32 a[4] = {one[2 * i], other[2 * i], one[2 * i + 1], other[2 * i + 1]};
        const u32 b[2] = {bytes_[2 * i], bytes_[2 * i + 1]};
        mma_16x8x32<kSigned>(c, a, b);
      }
    } else {
      KVPACK_FOR(i, kQuads) {
        mma_8x8x16<kSigned>(c[0], c[1], one[i], bytes_[i]);
        mma_8x8x16<kSigned>(c[2], c[3], other[i], bytes_[i]);
      }
    }
    KVPACK_FOR(i, 2) sums[i] = c[2 * i] * 256 + c[2 * i + 1];
  }

 private:
  u32 bytes_[kQuads];
};

// Volta has no integer tensor cores. A thread multiplies its quarter of the depth with all four queries, in the order
// column ^ 0, ..., column ^ 3, so that three shuffles bring each column its own query's sum.
template <int kQuads, bool kSigned, int kBytes>
class DotOperand {
 public:
  static constexpr int kLargest = (1 << (8 * kBytes - kSigned)) - 1;

  KVPACK_DEVICE explicit DotOperand(const u32 (&numbers)[2 * kQuads]) {
    u32 packed[kQuads / 2][kBytes];
    KVPACK_FOR(quad, kQuads / 2) {
      const u32* four = numbers + 4 * quad;
      const u32 first = permute_bytes(four[0], four[1], 0x5410), second = permute_bytes(four[2], four[3], 0x5410);
      packed[quad][0] = kBytes == 1 ? permute_bytes(first, second, 0x6420) : first;
      if constexpr (kBytes == 2) packed[quad][1] = second;
    }
    KVPACK_FOR(turn, kQueries) KVPACK_FOR(quad, kQuads) KVPACK_FOR(i, kBytes) {
      words_[turn][quad][i] = shuffle(packed[quad % (kQuads / 2)][i], holder_of<kQuads>(quad, column() ^ turn));
    }
  }

  KVPACK_DEVICE void multiply(const u32 (&one)[kQuads], const u32 (&other)[kQuads], int (&sums)[2]) const {
    sums[0] = sum_for(one), sums[1] = sum_for(other);
  }

 private:
  KVPACK_DEVICE int sum_for(const u32 (&quads)[kQuads]) const {
    const auto add = [&](int turn, int sum) {
      KVPACK_FOR(quad, kQuads) {
        const u32* words = words_[turn][quad];
        sum = kBytes == 1 ? dot_bytes<kSigned>(quads[quad], words[0], sum)
                          : dot_shorts<kSigned>(quads[quad], words[0], words[kBytes - 1], sum);
      }
      return sum;
    };
    const int far = add(2, shuffle_xor(add(3, 0), 1));
    return add(0, shuffle_xor(add(1, 0), 1)) + shuffle_xor(far, 2);
  }

  u32 words_[kQueries][kQuads][kBytes];
};

template <bool kFirst, class First, class Second>
struct Either {
  using Type = First;
};

template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};

template <int kQuads, bool kSigned, int kVoltaBytes = 2>
using Operand = typename Either<(kArchitecture >= 75), TensorCoreOperand<kQuads, kSigned>,
                                DotOperand<kQuads, kSigned, kVoltaBytes>>::Type;

// Adding this to a float of less than 2^22 leaves its nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
