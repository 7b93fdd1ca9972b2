// The search of kvpack/codecs/rounding.py, for kLanes rows at once: each lane of a vector is another token.
#pragma once

#include "kernels/math-inl.h"

namespace kvpack::KVPACK_ISA {

constexpr int kCandidates = 5;
// By bits, up to 6.
constexpr float kGaussianStep[] = {0, 0, 0.9957f, 0.5860f, 0.3352f, 0.1881f, 0.1041f};
constexpr float kSmallestRow = 1e-30f;

class Rounder {
 public:
  KVPACK_INLINE void set_row(int lane, const float* row, int width) {
    for (int c = 0; c < width; c++) channels_[c][kInput][lane] = row[c];
  }

  // Returns the scales. `shaping` is as `factor` leaves it, or null.
  Floats round(int bits, int width, const float* shaping) {
    Uints peak_bits = {};
    for (int c = 0; c < width; c++) peak_bits = max_magnitude(peak_bits, channels_[c][kInput]);
    const Floats peak = Floats(peak_bits);
    usable_ = (peak > kSmallestRow) & (peak < kInfinity);
    Floats power = {};
    for (int c = 0; c < width; c++) {
      Floats& x = channels_[c][kInput];
      x = usable_ ? x / peak : splat(1);
      power = fma(x, x, power);
    }
    choose_steps(bits, power / float(width));

    energy_ = Floats{};
    for (int n = 0; n < kCandidates; n++) along_[n] = residual_[n] = Floats{};
    shaping ? round_shaped(width, shaping) : round_plain(width);

    Floats least = splat(kInfinity), scale = {};
    best_ = Ints{};
    for (int n = 0; n < kCandidates; n++) {
      const Floats gain = energy_ / (energy_ - along_[n]);
      const Floats error = gain * gain * (residual_[n] - along_[n] * along_[n] / energy_);
      const Ints better = (error < least) & (gain > 0);
      least = better ? error : least, scale = better ? gain * steps_[n] : scale, best_ = better ? Ints{} + n : best_;
    }
    return usable_ ? scale * peak : peak < kInfinity ? Floats{} : splat(kNaN);
  }

  KVPACK_INLINE Uints codes(int channel) const {
    const Floats* entry = channels_[channel];
    Floats level = {};
    KVPACK_UNROLL
    for (int n = 0; n < kCandidates; n++) level = best_ == n ? (entry[kInput] - entry[n]) * inverse_steps_[n] : level;
    return usable_ ? Uints(level + top_level_ + kRounder) - kRounderBits : Uints{};
  }

 private:
  // Each channel has every candidate's rounding error, and then the number itself.
  static constexpr int kInput = kCandidates, kStreams = kCandidates + 1;

  void choose_steps(int bits, Floats mean_power) {
    Floats deviation = {};
    for (int lane = 0; lane < kLanes; lane++) deviation[lane] = __builtin_sqrtf(mean_power[lane]);
    for (int n = 0; n < kCandidates; n++) {
      steps_[n] = bits == 8 ? splat((1 + 0.01f * n) / 128) : deviation * (kGaussianStep[bits] * (0.82f + 0.1f * n));
      inverse_steps_[n] = 1 / steps_[n];
    }
    top_level_ = ((1 << bits) - 1) / 2.f;
  }

  // `targets` is the channel's number plus what earlier channels fed into it, for each stream.
  KVPACK_INLINE void round_channel(int channel, const Floats (&targets)[kStreams], float weight) {
    const Floats number = channels_[channel][kInput], seen = targets[kInput] * weight, top = splat(top_level_);
    energy_ = fma(seen, targets[kInput], energy_);
    KVPACK_UNROLL
    for (int n = 0; n < kCandidates; n++) {
      const Floats level = nearest(min(max(targets[n] * inverse_steps_[n], -top), top) - 0.5f) + 0.5f;
      const Floats rounded = level * steps_[n], residue = targets[n] - rounded;
      channels_[channel][n] = number - rounded;
      along_[n] = fma(seen, residue, along_[n]);
      residual_[n] = fma(residue * weight, residue, residual_[n]);
    }
  }

  void round_plain(int width) {
    for (int c = 0; c < width; c++) {
      Floats targets[kStreams];
      KVPACK_UNROLL
      for (int n = 0; n < kStreams; n++) targets[n] = channels_[c][kInput];
      round_channel(c, targets, 1);
    }
  }

  // Two channels at a time, so that each earlier error is loaded once for both.
  void round_shaped(int width, const float* shaping) {
    for (int c = 0; c < width; c += 2) {
      const float *feedback = shaping + c * width, *next_feedback = feedback + width;
      Floats targets[kStreams], next_targets[kStreams];
      KVPACK_UNROLL
      for (int n = 0; n < kStreams; n++) targets[n] = channels_[c][kInput], next_targets[n] = channels_[c + 1][kInput];
      for (int j = 0; j < c; j++) {
        KVPACK_UNROLL
        for (int n = 0; n < kStreams; n++) {
          const Floats error = channels_[j][n];
          add_product(targets[n], error, splat(feedback[j]));
          add_product(next_targets[n], error, splat(next_feedback[j]));
        }
      }
      round_channel(c, targets, feedback[c]);
      KVPACK_UNROLL
      for (int n = 0; n < kStreams; n++)
        next_targets[n] = fma(channels_[c][n], splat(next_feedback[c]), next_targets[n]);
      round_channel(c + 1, next_targets, next_feedback[c + 1]);
    }
  }

  Floats channels_[kMaxWidth][kStreams];
  Floats steps_[kCandidates], inverse_steps_[kCandidates], along_[kCandidates], residual_[kCandidates], energy_;
  Ints usable_, best_;
  float top_level_;
};

}  // namespace kvpack::KVPACK_ISA
