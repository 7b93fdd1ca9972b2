// Page formats, as the methods in kvpack/methods describe them.
//
// The helpers here and in call.h are compiled into every instruction set's kernels. Internal linkage keeps the linker
// from picking a copy that this processor cannot run.
#pragma once

#include <cstdint>

namespace kvpack {

constexpr int kPageTokens = 64;

enum class Dtype : int32_t { kFloat32, kFloat16, kBFloat16, kFp8E4M3, kFp8E5M2 };
enum class Family : int32_t { kFloat, kFp8, kInt8, kFp4, kPack };
// The scale byte of an FP4 block.
enum class BlockScale : int32_t { kE4M3, kPowerRoundedUp, kPowerRoundedDown };

struct Format {
  Family family;
  int32_t bits;
  Dtype dtype;             // of the codes, in the float and FP8 families
  int32_t scale_block;     // the channels that share a scale, in the FP4 family
  BlockScale block_scale;  // likewise
};

static constexpr int bits_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 32 : dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16 ? 16 : 8;
}

// Such pages hold a row of floats for each token. All others hold integers, in the order of kvpack/codecs/lanes.py.
static constexpr bool has_float_rows(Family family) { return family == Family::kFloat || family == Family::kFp8; }

static constexpr bool has_static_scale(const Format& format) {
  return format.family == Family::kFp8 || (format.family == Family::kFp4 && format.block_scale == BlockScale::kE4M3);
}

// Every page starts with its codes; the scales follow.
static constexpr int code_bytes(const Format& format, int width) { return kPageTokens * width * format.bits / 8; }

static constexpr int page_bytes(const Format& format, int width, bool keys) {
  const int codes = code_bytes(format, width);
  if (format.family == Family::kPack) return codes + 2 * kPageTokens + (keys ? 2 * width : 0);
  if (format.family == Family::kFp4) return codes + kPageTokens * width / format.scale_block;
  return format.family == Family::kInt8 ? codes + 4 * kPageTokens : codes;
}

}  // namespace kvpack
