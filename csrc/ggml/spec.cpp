#include "ggml/spec.h"

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

namespace kvpack::ggml {
namespace {

constexpr int kMostLayers = 4096;

[[noreturn]] void refuse(const std::string& word) {
  throw std::invalid_argument("KVPACK_KV_CACHE_DTYPE has '" + word +
                              "', but takes formats such as pack4, pack4/pack3 or pack3,0-1:int8. "
                              "`kvpack serve MODEL.gguf --dry-run` prints the value for a mix or a plan file.");
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text + separator);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

std::vector<Format> parse_side(const std::string& name) {
  static const std::map<std::string, Format> kStandard = {
      {"float32", {Family::kFloat, 32, Dtype::kFloat32, 0, {}}},
      {"float16", {Family::kFloat, 16, Dtype::kFloat16, 0, {}}},
      {"bfloat16", {Family::kFloat, 16, Dtype::kBFloat16, 0, {}}},
      {"fp8_e4m3", {Family::kFp8, 8, Dtype::kFp8E4M3, 0, {}}},
      {"fp8_e5m2", {Family::kFp8, 8, Dtype::kFp8E5M2, 0, {}}},
      {"int8", {Family::kInt8, 8, {}, 0, {}}},
      {"nvfp4", {Family::kFp4, 4, {}, 16, BlockScale::kE4M3}},
      {"fp4_mx_block16", {Family::kFp4, 4, {}, 16, BlockScale::kPowerRoundedUp}},
      {"mxfp4", {Family::kFp4, 4, {}, 32, BlockScale::kPowerRoundedDown}},
  };
  if (const auto found = kStandard.find(name); found != kStandard.end()) return {found->second};
  if (name.rfind("pack", 0) != 0) refuse(name);
  std::vector<Format> heads;
  for (const std::string& bits : split(name.substr(4), '+')) {
    if (bits.size() != 1 || bits.find_first_of("234568") != 0) refuse(name);
    heads.push_back({Family::kPack, bits[0] - '0', {}, 0, {}});
  }
  return heads;
}

LayerFormat parse_layer(const std::string& name) {
  const std::vector<std::string> sides = split(name, '/');
  if (sides.size() > 2) refuse(name);
  return {name, {parse_side(sides.front()), parse_side(sides.back())}};
}

}  // namespace

Spec Spec::from_environment() {
  const char* const text = std::getenv("KVPACK_KV_CACHE_DTYPE");
  const std::vector<std::string> parts = split(text ? text : "pack4", ',');
  Spec spec;
  spec.default_ = parse_layer(parts.front());
  for (auto part = parts.begin() + 1; part < parts.end(); part++) {
    const std::vector<std::string> words = split(*part, ':');
    if (words.size() != 2 || words[0].find_first_not_of("0123456789-") != std::string::npos) refuse(*part);
    int first, last;
    const int numbers = std::sscanf(words[0].c_str(), "%5d-%5d", &first, &last);
    if (numbers == 1) last = first;
    if (numbers < 1 || first < 0 || last < first || last >= kMostLayers) refuse(*part);
    for (int index = first; index <= last; index++) spec.exceptions_[index] = parse_layer(words[1]);
  }
  return spec;
}

const LayerFormat& Spec::of_layer(int index) const {
  const auto found = exceptions_.find(index);
  return found == exceptions_.end() ? default_ : found->second;
}

}  // namespace kvpack::ggml
