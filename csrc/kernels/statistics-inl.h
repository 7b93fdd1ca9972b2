// The queries' moment, the channel balance and the shaping matrix of kvpack/codecs/statistics.py and rounding.py.
#pragma once

#include "kernels/floats-inl.h"
#include "kernels/rotation-inl.h"

namespace kvpack::KVPACK_ISA {

constexpr float kKeyPowerFloor = 0x1p-8f, kQueryPowerFloor = 0x1p-14f, kChannelDamping = 0.3f, kDamping = 0x1p-8f;
constexpr float kLargestPlainMean = 4096;
constexpr int kObservedAtOnce = 32;

// The tokens of one sequence and head that have no codes yet: they are in the exact rows or in the new chunk.
struct Unencoded {
  const Pool& pool;
  const Tensor& chunk;
  const Span& span;
  int head;

  void load(int position, float* out) const {
    const bool is_new = position >= span.length;
    const uint8_t* row =
        is_new ? row_of(chunk, span, head, position - span.length) : exact_row_of(pool, span, head, position);
    load_row(chunk.type, row, pool.width, out);
  }

  // Calls visit(channel, numbers) for all of a page but the sinks, and returns the number of tokens.
  template <class Visit>
  int visit_page(int page, const Visit& visit) const {
    alignas(64) float row[kMaxWidth];
    const int first = max(page * kPageTokens, kSinkTokens), last = (page + 1) * kPageTokens;
    for (int position = first; position < last; position++) {
      load(position, row);
      for (int c = 0; c < pool.width; c += kLanes) visit(c, finite_or_zero(KVPACK_ISA::load<Floats>(row + c)));
    }
    return last - first;
  }

  void page_mean(int page, float* mean) const {
    for (int c = 0; c < pool.width; c++) mean[c] = 0;
    const int count =
        visit_page(page, [&](int c, Floats x) { store(mean + c, KVPACK_ISA::load<Floats>(mean + c) + x); });
    for (int c = 0; c < pool.width; c++) mean[c] /= count;
  }

  // Adds each channel's sum of squares around the page's mean to `power`.
  void add_page_power(int page, float* mean, float* power) const {
    page_mean(page, mean);
    visit_page(page, [&](int c, Floats x) {
      const Floats centred = x - KVPACK_ISA::load<Floats>(mean + c);
      store(power + c, fma(centred, centred, KVPACK_ISA::load<Floats>(power + c)));
    });
  }
};

constexpr int moment_columns(int row) { return row / 16 * 16 + 16; }
constexpr int moment_row_start(int row) { return moment_size(row / 16 * 16) + row % 16 * moment_columns(row); }

// `rows` is [count][width].
inline void add_outer_products(const float* rows, int count, int width, float* moment) {
  constexpr int kVectors = 16 / kLanes, kRows = kAccumulators / kVectors > 8 ? 8 : kAccumulators / kVectors;
  for (int i = 0; i < width; i += kRows) {
    for (int j = 0; j < moment_columns(i); j += 16) {
      Floats sums[kRows * kVectors] = {};
      for (const float* row = rows; row < rows + count * width; row += width) {
        KVPACK_UNROLL
        for (int n = 0; n < kRows * kVectors; n++) {
          sums[n] = fma(load<Floats>(row + j + n % kVectors * kLanes), splat(row[i + n / kVectors]), sums[n]);
        }
      }
      KVPACK_UNROLL
      for (int n = 0; n < kRows * kVectors; n++) {
        float* entry = moment + moment_row_start(i) + n / kVectors * moment_columns(i) + j + n % kVectors * kLanes;
        store(entry, load<Floats>(entry) + sums[n]);
      }
    }
  }
}

inline void observe(const Call& call, int sequence, int head, void* scratch) {
  const PagedKV& kv = call.kv;
  const Span& span = kv.spans[sequence];
  const int group = int(call.q.heads / kv.kv_heads), width = kv.keys.width, end = span.tokens * group;
  float* const rows = static_cast<float*>(scratch);
  for (int first = max(kSinkTokens - span.length, 0) * group; first < end; first += kObservedAtOnce) {
    const int count = min(kObservedAtOnce, end - first);
    for (int r = first; r < first + count; r++) {
      load_row(call.q.type, row_of(call.q, span, head * group + r % group, r / group), width,
               rows + (r - first) * width);
    }
    for (int i = 0; i < count * width; i += kLanes) store(rows + i, finite_or_zero(load<Floats>(rows + i)));
    add_outer_products(rows, count, width, kv.moment + statistics_index(kv, sequence, head) * moment_size(width));
  }
}

// Returns whether there was any power, and all of it finite.
inline bool make_relative(float* power, int width, float floor) {
  float mean = 0;
  for (int c = 0; c < width / 2; c++) {
    power[c] = power[c + width / 2] = power[c] + power[c + width / 2];
    mean += power[c] / (width / 2);
  }
  const bool usable = mean > 0 && mean < kInfinity;
  for (int c = 0; c < width; c++) power[c] = usable ? max(power[c] / mean, floor) : 1;
  return usable;
}

// `moment` may be null.
inline void set_balance(const Unencoded& keys, const float* moment, float* balance) {
  const int width = keys.pool.width;
  alignas(64) float mean[kMaxWidth], key_power[kMaxWidth] = {}, query_power[kMaxWidth] = {};
  for (int page = 0; page < 2; page++) keys.add_page_power(page, mean, key_power);
  for (int c = 0; moment && c < width; c++) query_power[c] = moment[moment_row_start(c) + c];
  make_relative(key_power, width, kKeyPowerFloor);
  const float key_exponent = make_relative(query_power, width, kQueryPowerFloor) ? 3 / 8.f : 1 / 4.f;
  for (int c = 0; c < width; c++) {
    balance[c] = __builtin_powf(key_power[c], key_exponent) / __builtin_powf(query_power[c], 1 / 16.f);
  }
}

inline float unevenness(const Pool& keys, int slot, int head, int page, const float* balance) {
  const Span whole{slot, 0, INT32_MAX, 0, 0, 0, 0};
  alignas(64) float mean[kMaxWidth], power[kMaxWidth] = {};
  Unencoded{keys, keys.exact, whole, head}.add_page_power(page, mean, power);
  float sum = 0, logs = 0;
  for (int c = 0; c < keys.width; c++) {
    if (__builtin_fabsf(mean[c]) > kLargestPlainMean) return kInfinity;
    const float balanced = power[c] / (balance[c] * balance[c]);
    sum += balanced, logs += __builtin_logf(balanced);
  }
  return sum / keys.width / __builtin_expf(logs / keys.width);
}

// Factors a symmetric matrix as U diag(d) U^T. Row k ends up with column k of U before its diagonal, and d[k] on it.
inline void factor(float* matrix, int width) {
  for (int k = width - 1; k > 0; k--) {
    float* const row = matrix + k * width;
    const float inverse = 1 / row[k];
    for (int i = 0; i < k; i++) {
      const Floats multiple = splat(-row[i] * inverse);
      float* const other = matrix + i * width;
      for (int j = 0; j <= i; j += kLanes)
        store(other + j, fma(load<Floats>(row + j), multiple, load<Floats>(other + j)));
    }
    for (int i = 0; i < k; i++) row[i] *= inverse;
  }
}

inline void prepare_seal(const Call& call, int sequence, int head, float* shaping, void* scratch) {
  const PagedKV& kv = call.kv;
  const int width = kv.keys.width;
  const float* const moment =
      kv.moment ? kv.moment + statistics_index(kv, sequence, head) * moment_size(width) : nullptr;
  float* const balance = kv.balance + statistics_index(kv, sequence, head) * width;
  if (balance[0] == 0) set_balance({kv.keys, call.k, kv.spans[sequence], head}, moment, balance);
  shaping[0] = 0;
  if (!moment) return;

  const auto power = [&](int c) { return moment[moment_row_start(c) + c]; };
  const auto damped = [&](int c) {
    return power(c) + kChannelDamping * (power(c) + power((c + width / 2) % width)) / 2;
  };
  float mean_power = 0;
  for (int c = 0; c < width; c++) mean_power += damped(c) * balance[c] * balance[c] / width;
  if (!(mean_power > 0 && mean_power < kInfinity)) return;

  // Into the basis of the codes: rotate the rows, and then the columns.
  float* const row = static_cast<float*>(scratch);
  for (int i = 0; i < width; i++) {
    for (int j = 0; j < i; j++) row[j] = moment[moment_row_start(i) + j];
    row[i] = damped(i);
    for (int j = i + 1; j < width; j++) row[j] = moment[moment_row_start(j) + i];
    for (int j = 0; j < width; j++) row[j] = row[j] * balance[i] * balance[j] / mean_power;
    rotate(row, width);
    for (int j = 0; j < width; j++) shaping[j * width + i] = row[j];
  }
  for (int i = 0; i < width; i++) {
    rotate(shaping + i * width, width);
    shaping[i * width + i] += kDamping;
  }
  factor(shaping, width);
}

}  // namespace kvpack::KVPACK_ISA
