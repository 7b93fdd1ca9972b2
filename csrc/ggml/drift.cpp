#include "ggml/drift.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ggml.h"

namespace kvpack::ggml {
namespace {

// About how many times the balance may raise the squared error of scores.
constexpr float kTolerated = 3;
// As in kernels/statistics-inl.h, which also lets the queries have a small say.
constexpr float kPowerFloor = 0x1p-8f, kBalanceExponent = 3 / 8.f;

// [width / 2]: the sum of squares around the mean, of each two channels that share a factor.
std::vector<float> pair_power(const Layer& layer, const Chain& chain, const Half* pending, int head, Range positions) {
  const int width = layer.geometry.widths[kKeys], count = positions.last - positions.first;
  std::vector<float> rows(count * width), mean(width), power(width / 2);
  for (int at = positions.first; at < positions.last; at++) {
    float* const row = &rows[(at - positions.first) * width];
    const size_t waiting = size_t(at - chain.stored) * layer.geometry.row(kKeys) + head * width;
    ggml_fp16_to_fp32_row(at < chain.stored ? layer.exact_row(chain, kKeys, head, at) : pending + waiting, row, width);
    for (int c = 0; c < width; c++) mean[c] += row[c] / count;
  }
  for (const float* row = rows.data(); row < rows.data() + rows.size(); row += width) {
    for (int c = 0, d = width / 2; d < width; c++, d++) {
      power[c] += (row[c] - mean[c]) * (row[c] - mean[c]) + (row[d] - mean[d]) * (row[d] - mean[d]);
    }
  }
  return power;
}

float mean_of(const std::vector<float>& numbers) {
  return std::reduce(numbers.begin(), numbers.end()) / numbers.size();
}

}  // namespace

bool keys_have_drifted(const Layer& layer, const Chain& chain, const Half* pending) {
  const Range page{chain.length - kPageTokens, chain.length};
  if (!layer.is_pack(kKeys) || page.first < std::max(chain.sealed, kOpeningTokens)) return false;
  for (int head = 0; head < layer.geometry.heads; head++) {
    std::vector<float> balanced = pair_power(layer, chain, pending, head, page), balance;
    if (chain.sealed) {
      const auto first = chain.balance.begin() + head * layer.geometry.widths[kKeys];
      balance.assign(first, first + balanced.size());
    } else {
      balance = pair_power(layer, chain, pending, head, {kSinkTokens, kOpeningTokens});
      const float floor = kPowerFloor * mean_of(balance);
      for (float& factor : balance) factor = std::pow(std::max(factor, floor), kBalanceExponent);
    }
    for (size_t c = 0; c < balance.size(); c++) balanced[c] /= balance[c] * balance[c];
    const float mean = mean_of(balanced);
    if (!std::isfinite(mean)) continue;
    // Channels that have only fallen quiet do no harm, so the quietest quarter count as the loudest of them.
    const auto quartile = balanced.begin() + balanced.size() / 4;
    std::nth_element(balanced.begin(), quartile, balanced.end());
    const float quiet = *quartile;
    for (float& power : balanced) power = std::log(std::max(power, quiet));
    if (mean > kTolerated * std::exp(mean_of(balanced))) return true;
  }
  return false;
}

}  // namespace kvpack::ggml
