// Writes the tokens of one page, in the bytes that kvpack/codecs defines.
#pragma once

#include "kernels/fp4_stages-inl.h"
#include "kernels/rounding-inl.h"
#include "kernels/statistics-inl.h"

namespace kvpack::KVPACK_ISA {

struct EncodeScratch {
  Rounder rounder;
  uint32_t quads[kPageTokens * kMaxWidth / 4];
  uint8_t packed[kPageTokens * kMaxWidth], kept_bits[kPageTokens * kMaxWidth];
};

// Where a code lies among 8-bit codes.
KVPACK_INLINE int code_index(bool keys, int width, int token, int channel) {
  return keys ? (channel / 4 * kPageTokens + token) * 4 + channel % 4 : (token / 4 * width + channel) * 4 + token % 4;
}

KVPACK_INLINE float largest_magnitude(const float* numbers, int count) {
  Uints peak = {};
  for (int c = 0; c < count; c += kLanes) peak = max_magnitude(peak, load<Floats>(numbers + c));
  return Floats(max_lanes(peak))[0];
}

inline float narrow(const float* row, int width, uint8_t* halves) {
  Uints peak = {};
  for (int c = 0; c < width; c += kLanes) {
    const Floats x = load<Floats>(row + c);
    const Uints code = round_to_minifloat<5, 10>(x, 65504, 0x7E00);
    store_codes<uint16_t>(halves, c, abs(x) == kInfinity ? code + 1 : code);
    peak = max_magnitude(peak, finite_or_zero(x));
  }
  return Floats(max_lanes(peak))[0];
}

inline void encode_int8(const float* row, bool keys, int width, int token, uint8_t* page) {
  const float scale = max(1e-6f, largest_magnitude(row, width) / 127), inverse = 1 / scale;
  store(page + kPageTokens * width + 4 * token, scale);
  for (int c = 0; c < width; c += kLanes) {
    const Floats scaled = finite_or_zero(load<Floats>(row + c) * inverse);
    const Ints whole = __builtin_convertvector(scaled, Ints);
    const Ints level = whole + __builtin_convertvector(2 * (scaled - to_floats(Uints(whole))), Ints);
    for (int lane = 0; lane < kLanes; lane++)
      page[code_index(keys, width, token, c + lane)] = uint8_t(level[lane] + 128);
  }
}

inline uint8_t fp4_scale_byte(BlockScale kind, float peak, float static_scale) {
  if (!(peak < kInfinity)) return kind == BlockScale::kE4M3 ? 0x7F : 0xFF;
  if (kind == BlockScale::kE4M3) return uint8_t(round_to_e4m3(splat(peak / (6 * static_scale)))[0]);
  if (kind == BlockScale::kPowerRoundedDown) return uint8_t(max((load<int32_t>(&peak) >> 23) - 2, 0));
  const float needed = max(peak / 6, 1e-10f);
  return uint8_t((load<int32_t>(&needed) + 0x7FFFFF) >> 23);
}

inline void encode_fp4(const float* row, const Pool& pool, int head, bool keys, int token, uint8_t* page) {
  const Format& format = format_of(pool, head);
  const BlockScale kind = format.block_scale;
  const int width = pool.width, block = format.scale_block, lanes = keys ? kPageTokens : width;
  const float static_scale = has_static_scale(format) ? pool.scale[head] : 1;
  for (int first = 0; first < width; first += block) {
    const uint8_t scale_bytes[kStrip] = {fp4_scale_byte(kind, largest_magnitude(row + first, block), static_scale)};
    page[code_bytes(format, width) + first / block * kPageTokens + token] = scale_bytes[0];
    Floats scales[kStripVectors];
    load_block_scales(kind, scale_bytes, scales);
    const float scale = scales[0][0] * static_scale;
    for (int c = first; c < first + block; c += kLanes) {
      Floats scaled = scale > 0 ? load<Floats>(row + c) / scale : Floats{};
      // Setting the last bit moves a tie away from zero, and carries no other number across one.
      if (kind == BlockScale::kPowerRoundedUp) scaled = Floats(Uints(scaled) | 1);
      const Uints codes = round_to_minifloat<2, 1>(scaled, 6, 0);
      for (int i = 0; i < kLanes; i++) {
        const int depth = keys ? c + i : token, lane = keys ? token : c + i, shift = depth & 4;
        uint8_t& byte = page[(depth / 8 * lanes + lane) * 4 + depth % 4];
        byte = uint8_t((byte & 0xF0 >> shift) | codes[i] << shift);
      }
    }
  }
}

// Packs scratch.quads into the page, leaving the codes of its first `kept` tokens as they are.
inline void write_codes(int bits, bool keys, int width, int kept, EncodeScratch& scratch, uint8_t* page) {
  const int depth = keys ? width : kPageTokens, lanes = keys ? kPageTokens : width;
  pack_codes(bits, scratch.quads, depth, lanes, kept ? scratch.packed : page);
  if (!kept) return;
  uint8_t* const mask = reinterpret_cast<uint8_t*>(scratch.quads);
  for (int token = 0; token < kPageTokens; token++) {
    for (int c = 0; c < width; c++) mask[code_index(keys, width, token, c)] = token < kept ? (1 << bits) - 1 : 0;
  }
  pack_codes(bits, scratch.quads, depth, lanes, scratch.kept_bits);
  for (int i = 0; i < kPageTokens * width * bits / 8; i++) {
    page[i] = (page[i] & scratch.kept_bits[i]) | (scratch.packed[i] & ~scratch.kept_bits[i]);
  }
}

// `balance` is null for values.
inline void encode_pack(const Unencoded& source, int index, int kept, const float* balance, const float* shaping,
                        EncodeScratch& scratch, uint8_t* page) {
  const Format& format = format_of(source.pool, source.head);
  const int width = source.pool.width, bits = format.bits;
  const bool keys = balance != nullptr;
  uint8_t* const scales = page + code_bytes(format, width);
  uint8_t* const codes = reinterpret_cast<uint8_t*>(scratch.quads);
  alignas(64) float mean[kMaxWidth], row[kMaxWidth];
  if (keys && !kept) {
    source.page_mean(index, mean);
    store_row(Dtype::kFloat16, mean, width, 1, scales + 2 * kPageTokens);
  }
  if (keys) load_row(Dtype::kFloat16, scales + 2 * kPageTokens, width, mean);

  for (int first = 0; first < kPageTokens; first += kLanes) {
    for (int token = first; token < first + kLanes; token++) {
      const int position = index * kPageTokens + token;
      if (token < kept || position < kSinkTokens) {
        for (int c = 0; c < width; c++) row[c] = 0;
      } else {
        source.load(position, row);
        for (int c = 0; keys && c < width; c += kLanes) {
          store(row + c, (load<Floats>(row + c) - load<Floats>(mean + c)) / load<Floats>(balance + c));
        }
        rotate(row, width);
      }
      scratch.rounder.set_row(token - first, row, width);
    }
    const Floats scale = scratch.rounder.round(bits, width, shaping);
    const Uints narrowed = scale == scale ? (Uints(scale) + 0x4000) >> 15 : splat_bits(0xFF80);
    for (int token = max(first, kept); token < first + kLanes; token++)
      store(scales + 2 * token, uint16_t(narrowed[token - first]));
    for (int c = 0; c < width; c++) {
      const Uints code = scratch.rounder.codes(c);
      uint8_t* const at = codes + code_index(keys, width, first, c);
      KVPACK_UNROLL
      for (int lane = 0; lane < kLanes; lane++) at[code_index(keys, width, lane, 0)] = uint8_t(code[lane]);
    }
  }
  write_codes(bits, keys, width, kept, scratch, page);
}

inline void encode(const Call& call, bool keys, int sequence, int head, int index, const float* shaping,
                   void* scratch) {
  const PagedKV& kv = call.kv;
  const Pool& pool = keys ? kv.keys : kv.values;
  const Unencoded source{pool, keys ? call.k : call.v, kv.spans[sequence], head};
  const Format& format = format_of(pool, head);
  const Range positions = to_encode(kv, pool, source.span);
  const int base = index * kPageTokens, kept = max(positions.first - base, 0);
  uint8_t* const page = page_of(kv, pool, sequence, head, index);
  if (format.family == Family::kPack) {
    const float* balance = keys ? balance_of(kv, sequence, head) : nullptr;
    return encode_pack(source, index, kept, balance, shaping, *static_cast<EncodeScratch*>(scratch), page);
  }
  alignas(64) float row[kMaxWidth];
  for (int token = kept; token < min(positions.last - base, kPageTokens); token++) {
    source.load(base + token, row);
    if (format.family == Family::kInt8) {
      encode_int8(row, keys, pool.width, token, page);
    } else if (format.family == Family::kFp4) {
      encode_fp4(row, pool, head, keys, token, page);
    } else {
      store_row(format.dtype, row, pool.width, pool.scale[head], page + token * pool.width * format.bits / 8);
    }
  }
}

}  // namespace kvpack::KVPACK_ISA
