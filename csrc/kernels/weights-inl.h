// Rounds a query, or a page's probabilities, to the weights of integer dot products.
#pragma once

#include "kernels/query-inl.h"

namespace kvpack::KVPACK_ISA {

// Bytes are twice as fast, but too coarse for 8-bit codes.
enum class Weights { kSignedBytes, kUnsignedBytes, kWords };

// Four numbers make a quad. As bytes, they fill one 32-bit slot. As words, the pairs (0, 2) and (1, 3) are in the first
// two of four slots: the gaps spare a shuffle across the vector.
constexpr int slots_per_quad(Weights weights) { return weights == Weights::kWords ? 4 : 1; }

struct PackWords {
  static constexpr int source(int i) { return i / 16 * 16 + i % 2 + (i & 2) * 4 + (i & 4); }
};

KVPACK_INLINE void store_words(uint32_t* slots, Uints weights) {
  store(slots, shuffle<PackWords>(Bytes(weights), Bytes(weights)));
}

// 14 bits are as many as a sum over 512 codes of 8 bits can take.
constexpr float largest_weight(Weights weights) {
  return weights == Weights::kWords ? 16383 : weights == Weights::kSignedBytes ? 127 : 255;
}

KVPACK_INLINE Floats inverse_of(Floats step) { return 1 / at_least(1e-36f, step); }

// With kNarrowSums, a run of byte weights is summed in the two 16-bit halves of a lane. The step is raised, in the rare
// case that it has to be, until no codes could overflow them. A run is a page's tokens, or this many channels.
constexpr int run_channels(int bits) { return bits <= 4 ? 128 : 2048 >> bits; }

// The least step, for each unit that the magnitudes in one half of a run of `count` weights add up to.
constexpr float step_per_sum(int count, int largest_code, int largest_sum) {
  return largest_code / (largest_sum - count / 2.f * largest_code);  // rounding adds less than 1 to each weight
}

// Queries

// What one unit of weight is worth. If a number is NaN, so is the step.
template <Weights kWeights>
KVPACK_INLINE Floats step_for_query(const float* numbers, int width) {
  Uints peak = {};
  for (int c = 0; c < width; c += kLanes) peak = max_magnitude(peak, load<Floats>(numbers + c));
  return Floats(max_lanes(peak)) * (1 / largest_weight(kWeights));
}

// Weights 0 and 1 of each quad meet in one half, and weights 2 and 3 in the other.
KVPACK_INLINE Floats sum_halves(Floats x) {
  static_assert(!kNarrowSums || kLanes <= 8);
  if constexpr (kLanes > 4) x += shuffle<Swap<4 % kLanes>>(x, x);
  return x + shuffle<Swap<1>>(x, x);
}

inline Floats step_for_query_bytes(const float* numbers, int width, int bits) {
  Uints step = Uints(step_for_query<Weights::kSignedBytes>(numbers, width));
  const int run = run_channels(bits);
  for (int first = 0; kNarrowSums && first < width; first += run) {
    Floats above = {}, below = {};
    for (int c = first; c < min(first + run, width); c += kLanes) {
      above += max(load<Floats>(numbers + c), Floats{}), below += max(-load<Floats>(numbers + c), Floats{});
    }
    const Floats sums = max(sum_halves(above), sum_halves(below));
    step = max(step, max_lanes(Uints(sums * step_per_sum(run, (1 << bits) - 1, INT16_MAX))));
  }
  return Floats(step);
}

// One digit, for codes of `bits` bits. What it leaves out remains in `numbers`.
inline void round_query_to_bytes(float* numbers, int width, int bits, RoundedQuery& out) {
  const Floats plain_step = step_for_query_bytes(numbers, width, bits), inverse = inverse_of(plain_step);
  Floats sum = {}, energy = {}, along = {};
  Uints bytes[kMaxWidth / kLanes];
  for (int c = 0; c < width; c += kLanes) {
    const Floats steps = load<Floats>(numbers + c) * inverse, whole = nearest(steps);
    bytes[c / kLanes] = truncate(whole) & 0xFF;
    sum += whole, energy = fma(steps, steps, energy), along = fma(steps, whole, along);
  }
  for (int i = width / kLanes; i % 4; i++) bytes[i] = Uints{};
  for (int c = 0; c < width; c += 4 * kLanes) store(out.slots + c / 4, pack_bytes(bytes + c / kLanes));
  // The keys that score highest lie along the query, so the step is corrected until no error does.
  energy = sum_lanes(energy), along = sum_lanes(along);
  const Floats step = along > 0 ? plain_step * (energy / along) : plain_step;
  for (int c = 0; c < width; c += kLanes) {
    const Floats x = load<Floats>(numbers + c);
    store(numbers + c, fma(nearest(x * inverse), -step, x));
  }
  out.step = step[0], out.sum = sum_lanes(sum)[0];
}

// Returns the sum of the weights.
KVPACK_INLINE float round_query_to_words(const float* numbers, int count, Floats inverse_step, uint32_t* slots) {
  Floats sum = {};
  for (int c = 0; c < count; c += kLanes) {
    const Floats shifted = fma(load<Floats>(numbers + c), inverse_step, splat(kRounder));
    store_words(slots + c, Uints(shifted));
    sum += shifted - kRounder;
  }
  return sum_lanes(sum)[0];
}

// Probabilities
//
// A value's weight is its probability times its scale, and a page's largest weight sets the step. Rounding to the
// nearest step would drop all the faint tokens beside a strong one, in every page alike, and those errors add up. So
// each weight is rounded down after a dither from [0, 1) is added: the errors have a mean of zero, whatever the input,
// and a variance of about step^2 / 6. A page whose noise would take the total past this share of the root sum of
// squares of all weights so far gets a low digit.
constexpr float kNoiseShare = 0.01f;
constexpr float kNoisePerSquaredStep = kPageTokens / 6.f / (kNoiseShare * kNoiseShare);
// Low digits to a step. Even with 6-bit codes, a page of them cannot overflow 16 bits.
constexpr float kLowUnits = 31;
// Where `signal` starts, so that it is never subnormal.
constexpr float kLeastSignal = 1e-36f;

// Multiples of the golden ratio, which spread evenly over a page's tokens and over one token of consecutive pages.
struct Dither {
  static constexpr int kPages = 256;
  float none[kPageTokens] = {}, sequence[kPages + kPageTokens] = {};

  constexpr Dither() {
    for (uint32_t i = 0; i < kPages + kPageTokens; i++) sequence[i] = ((i * 0x9E3779B9u >> 24) + 0.5f) / 256;
  }
  // A high digit that a low one will follow takes none.
  const float* of(int page, Digit digit, const PageRow& row) const {
    return digit == kHigh && row.has_low_digit ? none : sequence + unsigned(page) % kPages;
  }
};
constexpr Dither kDither;

using PageFloats = Floats[kPageVectors];

// With kNarrowSums, how far a lane's sum of weights raises the peak that sets the step.
constexpr float peak_per_lane_sum(int largest_code) {
  const float half_of_lanes = kLanes / 2;
  return largest_weight(Weights::kUnsignedBytes) * step_per_sum(kPageTokens, largest_code, UINT16_MAX) * half_of_lanes;
}

// Sets each row's step for one page. `largest` and `typical` are each token's scales, which differ if it has several.
template <Weights kWeights, int kRows>
KVPACK_INLINE void choose_steps(Query* queries, PageRow* rows, const PageFloats& largest, const PageFloats& typical,
                                float peak_per_sum) {
  constexpr bool kBytes = kWeights != Weights::kWords;
  Uints peaks[kRows];  // weights are never negative, and as bits NaN is the largest
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    Floats sum = {}, signal = queries[r].signal;
    KVPACK_UNROLL
    for (int i = 0; i < kPageVectors; i++) {
      const Floats probability = load<Floats>(rows[r].scores + i * kLanes), weight = probability * largest[i];
      peaks[r] = i ? max(peaks[r], Uints(weight)) : Uints(weight), sum = i ? sum + weight : weight;
      signal = fma(probability * typical[i], probability * typical[i], signal);
    }
    if (kBytes && kNarrowSums) peaks[r] = max(peaks[r], Uints(sum * peak_per_sum));
    if (kBytes) queries[r].signal = signal;
  }
  const Four peak = first_four(Floats(reduce_rows(peaks, Larger{})));
  const Four steps = peak * (1 / largest_weight(kWeights)), inverse = 1 / max(Four{} + 1e-36f, steps);
  const Four normal_steps = max(Four{} + 1e-18f, steps), noise = normal_steps * normal_steps * kNoisePerSquaredStep;
  KVPACK_UNROLL
  for (int r = 0; r < kRows; r++) {
    rows[r].step = steps[r], rows[r].inverse_step = inverse[r];
    rows[r].noise = kBytes ? noise[r] : 0, rows[r].has_low_digit = false;
  }
}

// Gives a low digit to the pages of a run whose noise this row cannot afford. Returns whether there are any.
KVPACK_INLINE bool assign_low_digits(const Block& row, int pages) {
  Query& query = *row.queries;
  float noise = query.noise;
  for (int page = 0; page < pages; page++) noise += row.rows_of(page)->noise;
  if (noise > query.known_signal) query.known_signal = sum_lanes(query.signal)[0];
  const bool any = noise > query.known_signal;
  for (int left = pages; left && noise > query.known_signal; left--) {
    PageRow* loudest = row.rows_of(0);
    for (int page = 1; page < pages; page++) {
      if (row.rows_of(page)->noise > loudest->noise) loudest = row.rows_of(page);
    }
    loudest->has_low_digit = true, loudest->noise = 0;
    noise = query.noise;
    for (int page = 0; page < pages; page++) noise += row.rows_of(page)->noise;
  }
  query.noise = noise;
  return any;
}

// Rounds weight(i) * factor(i), which is in steps, and returns lanes that add up to the sum of the weights.
template <Weights kWeights, Digit kDigit, class Weight, class Factor>
KVPACK_INLINE Uints round_probabilities(const Weight& weight, const Factor& factor, const float* dither,
                                        uint32_t* slots) {
  constexpr bool kSumsBytes = kWeights != Weights::kWords && !kNarrowSums;
  Uints weights[kPageVectors], sum = {};
  KVPACK_UNROLL
  for (int i = 0; i < kPageVectors; i++) {
    const Floats shift = load<Floats>(dither + i * kLanes);
    if constexpr (kDigit == kHigh) {
      weights[i] = truncate(fma(weight(i), factor(i), shift));
    } else {
      const Floats steps = weight(i) * factor(i);
      weights[i] = truncate(fma(steps - to_floats(truncate(steps)), splat(kLowUnits), shift));
    }
    if (!kSumsBytes) sum += weights[i];
  }
  KVPACK_UNROLL
  for (int i = 0; i < kPageVectors; i++) {
    if (kWeights == Weights::kWords) store_words(slots + i * kLanes, weights[i]);
    if (kWeights == Weights::kWords || i % 4) continue;
    const Uints bytes = pack_bytes(weights + i);
    store(slots + i * kLanes / 4, bytes);
    if (kSumsBytes) dot_bytes<false>(sum, splat_bits(0x01010101), bytes);
  }
  return sum;
}

}  // namespace kvpack::KVPACK_ISA
