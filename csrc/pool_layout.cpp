#include "pool_layout.h"

#include "require.h"

namespace kvpack {
namespace {

Format format_for(const MethodFacts& method, int32_t bits) {
  const std::string &family = method.family, &variant = method.kernel_format;
  const int32_t block = method.scale_block;
  const auto floats = [&](Family kind, Dtype dtype) { return Format{kind, bits, dtype, 0, {}}; };
  const auto fp4 = [&](BlockScale scale) { return Format{Family::kFp4, bits, {}, block, scale}; };
  if (family == "pack" && ((bits >= 2 && bits <= 6) || bits == 8)) return {Family::kPack, bits, {}, 0, {}};
  if (family == "int8" && bits == 8) return {Family::kInt8, bits, {}, 0, {}};
  if (family == "float" && bits == 32) return floats(Family::kFloat, Dtype::kFloat32);
  if (family == "float" && bits == 16) {
    if (variant == "float16") return floats(Family::kFloat, Dtype::kFloat16);
    if (variant == "bfloat16") return floats(Family::kFloat, Dtype::kBFloat16);
  }
  if (family == "fp8" && bits == 8) {
    if (variant == "fp8_e4m3") return floats(Family::kFp8, Dtype::kFp8E4M3);
    if (variant == "fp8_e5m2") return floats(Family::kFp8, Dtype::kFp8E5M2);
  }
  if (family == "fp4" && bits == 4 && (block == 16 || block == 32)) {
    if (variant == "nvfp4") return fp4(BlockScale::kE4M3);
    if (variant == "fp4_mx_block16") return fp4(BlockScale::kPowerRoundedUp);
    if (variant == "mxfp4") return fp4(BlockScale::kPowerRoundedDown);
  }
  throw std::invalid_argument("The CPU kernels have no format '" + variant + "' of the family '" + family + "' with " +
                              std::to_string(bits) + " bits. Pack formats have 2, 3, 4, 5, 6 or 8.");
}

}  // namespace

std::vector<HeadLayout> lay_out_heads(const MethodFacts& method, int width, bool keys, const BlockShape& shape) {
  require_within("A pool's width", width, 16, kMaxWidth);
  require(!method.head_bits.empty(), "A cache needs at least one KV head.");
  const bool end_to_end = shape.rows == 1;
  require(end_to_end || shape.rows == static_cast<int64_t>(method.head_bits.size()),
          "A pool's blocks must have a row for each KV head, or one row for all.");
  std::vector<HeadLayout> heads;
  int64_t offset = 0;
  for (const int32_t bits : method.head_bits) {
    const Format format = format_for(method, bits);
    require(width % 16 == 0 && (!format.scale_block || width % format.scale_block == 0),
            "A pool's width must be a multiple of 16, and of its scale block.");
    const int bytes = page_bytes(format, width, keys);
    require(end_to_end || bytes == shape.row_bytes, "A pool has the wrong page_bytes.");
    heads.push_back({format, offset});
    offset += end_to_end ? bytes : shape.row_stride;
  }
  require(!end_to_end || offset == shape.row_bytes, "A pool has the wrong page_bytes.");
  return heads;
}

}  // namespace kvpack
