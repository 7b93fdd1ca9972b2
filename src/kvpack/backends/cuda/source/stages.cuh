// The two stages that know the formats: scoring a page of keys, and summing a page of values.
//
// A thread has the scores and the weights of its column's query for the tokens 8 * row to 8 * row + 7.
#pragma once

#include "codes.cuh"
#include "products.cuh"

constexpr int kTokens = kPageTokens / kRows;
constexpr int kByHead = 0;

// One side's format. With kByHead, the bits are read at run time, so that one kernel serves every mix.
template <int kWidth_, int kBits_, bool kPack_>
struct Format {
  static constexpr int kWidth = kWidth_, kBits = kBits_, kChannels = kWidth / kRows;
  static constexpr bool kPack = kPack_;  // or else int8
};

template <int kValue>
struct Bits {
  static constexpr int kBits = kValue;
};

// One head's pages in a pool.
template <class F>
class Pages {
 public:
  KVPACK_DEVICE Pages(const Pool& pool, int head)
      : first_(pool.pages + (F::kBits == kByHead ? pool.heads[2 * head] * 16 : head * pool.head_stride)),
        stride_(pool.block_stride),
        bits_(F::kBits == kByHead ? pool.heads[2 * head + 1] : F::kBits) {}

  KVPACK_DEVICE const u8* page(int block) const { return first_ + u32(block) * stride_; }
  KVPACK_DEVICE int bits() const { return bits_; }
  KVPACK_DEVICE float zero_code() const { return F::kPack ? ((1 << bits_) - 1) / 2.f : 128; }
  KVPACK_DEVICE const u8* after_codes(const u8* page) const { return page + kPageTokens * F::kWidth / 8 * bits_; }

  KVPACK_DEVICE void load_scales(const u8* page, float (&scales)[kTokens]) const {
    u32 words[F::kPack ? 4 : 8];
    KVPACK_FOR(i, int(sizeof(words)) / 16)
    load_words(words + 4 * i, after_codes(page) + row() * sizeof(words) + 16 * i);
    KVPACK_FOR(i, kTokens) {
      if constexpr (F::kPack) {
        scales[i] = as_float((i % 2 ? words[i / 2] >> 1 : words[i / 2] << 15) & 0x7FFF8000);
      } else {
        scales[i] = as_float(words[i]);
      }
    }
  }

  // Each thread asks for some 64 bytes of the page. `extra` counts the bytes after the scales.
  KVPACK_DEVICE void prefetch(int block, int extra) const {
    const int rest = kPageTokens * (F::kPack ? 2 : 4) + extra, bytes = kPageTokens * F::kWidth / 8 * bits_ + rest;
    const int own = threadIdx.x % 32 * 64, most = kPageTokens * F::kWidth / 8 * (F::kBits == kByHead ? 8 : F::kBits);
    KVPACK_FOR(turn, (most + rest + 2047) / 2048) {
      if (own + turn * 2048 < bytes) prefetch_to_l2(page(block) + own + turn * 2048);
    }
  }

  template <class Run>
  KVPACK_DEVICE void with_bits(const Run& run) const {
    if constexpr (F::kBits != kByHead) {
      run(Bits<F::kBits>());
    } else {
      switch (bits_) {
        case 2:
          return run(Bits<2>());
        case 3:
          return run(Bits<3>());
        case 4:
          return run(Bits<4>());
        case 5:
          return run(Bits<5>());
        case 6:
          return run(Bits<6>());
        default:
          return run(Bits<8>());
      }
    }
  }

 private:
  const u8* first_;
  i64 stride_;
  int bits_;
};

// Calls take(i, sum) for four lanes. A `shift` moves odd quads down, to be worth as much as even ones.
template <class Four, class Other, class Take>
KVPACK_DEVICE void multiply_lanes(const Four& codes, const Other& operand, int shift, const Take& take) {
  KVPACK_FOR(pair, 2) {
    u32 quads[2][Four::kQuads];
    KVPACK_FOR(i, 2) {
      codes.unpack(2 * pair + i, quads[i]);
      KVPACK_FOR(quad, Four::kQuads / 2) quads[i][2 * quad + 1] >>= shift;
    }
    int sums[2];
    operand.multiply(quads[0], quads[1], sums);
    KVPACK_FOR(i, 2) take(2 * pair + i, float(sums[i]));
  }
}

template <class F>
class KeyStage {
 public:
  // `q` is this row's eighth of the channels, scaled so that scores are in bits. `balance` is the head's.
  KVPACK_DEVICE KeyStage(const Pages<F>& pages, const float (&q)[F::kChannels], const float* balance)
      : pages_(pages), operand_(round_query(q, balance).numbers) {}

  KVPACK_DEVICE void score(int block, float (&scores)[kTokens]) const {
    const u8* page = pages_.page(block);
    float scales[kTokens];
    pages_.load_scales(page, scales);
    const float part_of_mean = score_mean(page);
    pages_.with_bits([&](auto bits) {
      KVPACK_FOR(half, 2) {
        const Codes<decltype(bits)::kBits, F::kWidth, kPageTokens> codes(page, kTokens, 4 * half);
        multiply_lanes(codes, operand_, kCoarse ? F::kBits : 0, [&](int i, float sum) { scores[4 * half + i] = sum; });
      }
    });
    // No load moves past a shuffle, so any sooner this would make the codes a second wait for memory.
    const float shared = F::kPack ? sum_of_rows(part_of_mean) : 0;
    KVPACK_FOR(i, kTokens) scores[i] = (scores[i] * step_ + offset_) * scales[i] + shared;
  }

  KVPACK_DEVICE void prefetch(int block) const { pages_.prefetch(block, F::kPack ? 2 * F::kWidth : 0); }

 private:
  // On Volta each byte of a query costs as much again. Beside codes this narrow, one is enough, as it is on CPUs.
  static constexpr bool kCoarse = kArchitecture < 75 && F::kBits != kByHead && F::kBits <= 4;
  using Queries = Operand<F::kWidth / 16, true, kCoarse ? 1 : 2>;

  struct Rounded {
    u32 numbers[F::kChannels];
  };

  KVPACK_DEVICE Rounded round_query(const float (&q)[F::kChannels], const float* balance) {
    float x[F::kChannels], magnitudes[F::kChannels], sum = 0;
    KVPACK_FOR(i, F::kChannels) plain_[i] = x[i] = q[i];
    if constexpr (F::kPack) rotate(x, balance);
    KVPACK_FOR(i, F::kChannels) magnitudes[i] = fabsf(x[i]);
    step_ = largest_of_rows(magnitudes, 1e-30f) / Queries::kLargest;
    Rounded rounded;
    KVPACK_FOR(i, F::kChannels) {
      const float worth = i / 4 % 2 && !kCoarse ? odd_quad_worth(pages_.bits()) : 1;
      const float number = x[i] * inverse_fast(step_ * worth) + kRounder;
      rounded.numbers[i] = as_bits(number);
      sum += (number - kRounder) * worth;
    }
    offset_ = -pages_.zero_code() * sum_of_rows(sum) * step_;
    return rounded;
  }

  // As kvpack/codecs/rotation.py. A row's signs never straddle two of the words that hold them.
  static KVPACK_DEVICE void rotate(float (&x)[F::kChannels], const float* balance) {
    constexpr unsigned long long kSigns[] = {KVPACK_SIGNS_0, KVPACK_SIGNS_1, KVPACK_SIGNS_2, KVPACK_SIGNS_3};
    const int first = row() * F::kChannels;
    u32 signs = 0;
    KVPACK_FOR(word, F::kWidth / 64) signs |= u32(kSigns[word] >> first % 64) * (first / 64 == word);
    const float norm = 1 / sqrtf(F::kWidth);
    KVPACK_FOR(i, F::kChannels) x[i] *= balance[first + i] * (signs >> i & 1 ? -norm : norm);
    KVPACK_FOR(stage, 5) KVPACK_FOR(i, F::kChannels) {
      const int partner = i | 1 << stage;
      if (partner != i && partner < F::kChannels) {
        const float difference = x[i] - x[partner];
        x[i] += x[partner], x[partner] = difference;
      }
    }
    KVPACK_FOR(bit, 3) KVPACK_FOR(i, F::kChannels) {
      x[i] = shuffle_xor(x[i], kQueries << bit) + (row() >> bit & 1 ? -x[i] : x[i]);
    }
  }

  // This row's channels only.
  KVPACK_DEVICE float score_mean(const u8* page) const {
    if constexpr (!F::kPack) return 0;
    const u8* mean = pages_.after_codes(page) + 2 * (kPageTokens + row() * F::kChannels);
    float sum = 0;
    KVPACK_FOR(part, F::kChannels / 8) {
      u32 words[4];
      load_words(words, mean + 16 * part);
      KVPACK_FOR(i, 8) sum += plain_[8 * part + i] * from_float16(u16(words[i / 2] >> i % 2 * 16));
    }
    return sum;
  }

  // The first four are set while the operand is made, so they must come before it.
  Pages<F> pages_;
  float plain_[F::kChannels];
  float step_, offset_;  // a product with the codes, times the step, plus the offset, is one with the levels
  Queries operand_;
};

// Its sums are those of this column's query, for the channels 32 * (i / 4) + 4 * row + i % 4, in the basis of the
// codes.
template <class F>
class ValueStage {
 public:
  KVPACK_DEVICE explicit ValueStage(const Pages<F>& pages) : pages_(pages) {}

  KVPACK_DEVICE void load_scales(int block, float (&scales)[kTokens]) const {
    pages_.load_scales(pages_.page(block), scales);
  }

  KVPACK_DEVICE void prefetch(int block) const { pages_.prefetch(block, 0); }

  // sums = sums * decay + weights . codes, where the weights already hold the tokens' scales.
  KVPACK_DEVICE void add(int block, const float (&weights)[kTokens], float decay) {
    constexpr float kLargest = 65520;  // a multiple of every worth
    const float largest = largest_of_rows(weights, 1e-30f), step = largest * (1 / kLargest);
    const int worth = odd_quad_worth(pages_.bits());
    const float gain = inverse_fast(largest) * kLargest, odd_gain = gain * inverse_worth();
    u32 numbers[kTokens], masses[2] = {};
    KVPACK_FOR(i, kTokens) {
      numbers[i] = as_bits(weights[i] * (i < 4 ? gain : odd_gain) + kRounder);
      masses[i / 4] += numbers[i];
    }
    const int mass = masses[0] + masses[1] * worth - 4 * (1 + worth) * as_bits(kRounder);
    mass_ = mass_ * decay + float(mass) * step;

    const Operand<kPageTokens / 16, false> operand(numbers);
    const u8* page = pages_.page(block);
    pages_.with_bits([&](auto bits) {
      KVPACK_FOR(part, F::kChannels / 4) {
        const Codes<decltype(bits)::kBits, kPageTokens, F::kWidth> codes(page, 4, 32 * part);
        float* sums = sums_ + 4 * part;
        multiply_lanes(codes, operand, 0, [&](int i, float sum) { sums[i] = sums[i] * decay + sum * step; });
      }
    });
  }

  // All threads must call this. Only those with an address write.
  KVPACK_DEVICE void write(float* out, float factor) const {
    const float zero = pages_.zero_code() * sum_of_rows(mass_);
    KVPACK_FOR(part, F::kChannels / 4) {
      float four[4];
      KVPACK_FOR(i, 4) four[i] = (sums_[4 * part + i] - zero) * factor;
      if (out) store_floats(out + 32 * part + 4 * row(), four);
    }
  }

 private:
  KVPACK_DEVICE float inverse_worth() const { return as_float((127 - (pages_.bits() <= 4 ? pages_.bits() : 0)) << 23); }

  Pages<F> pages_;
  float sums_[F::kChannels] = {};
  float mass_ = 0;  // this row's share of the sum of the rounded weights
};
