// Picks the stage for a format and a number of rows, and finds where each token of a page lies.
#pragma once

#include "kernels/float_stages-inl.h"
#include "kernels/fp4_stages-inl.h"

namespace kvpack::KVPACK_ISA {

constexpr bool is_integer(Format format) { return format >= Format::kInt8; }

template <class Function>
KVPACK_INLINE void with_rows(int rows, const Function& function) {
  if (rows == 4) return function(Constant<4>{});
  if (rows == 3) return function(Constant<3>{});
  if (rows == 2) return function(Constant<2>{});
  function(Constant<1>{});
}

// Bytes are too coarse as weights of 8-bit codes.
template <class Function>
KVPACK_INLINE void with_precision(int bits, bool fine, const Function& function) {
  if (bits == 8) return function(Constant<8>{}, std::true_type{});
  const auto choose = [&](auto narrow) {
    fine ? function(narrow, std::true_type{}) : function(narrow, std::false_type{});
  };
  if (bits == 4) return choose(Constant<4>{});
  if (bits == 3) return choose(Constant<3>{});
  choose(Constant<2>{});
}

template <Format kFormat = Format::kFloat32, class Function>
KVPACK_INLINE void with_float_format(Format format, const Function& function) {
  if (format == kFormat) return function(std::integral_constant<Format, kFormat>{});
  if constexpr (kFormat < Format::kFp8E5M2)
    with_float_format<static_cast<Format>(static_cast<int>(kFormat) + 1)>(format, function);
}

// The keys or the values of one sequence and head. Ranges count from the start of a page.
class Side {
 public:
  Side(const Call& call, bool keys, int sequence, int head)
      : kv_(call.kv),
        pool_(keys ? kv_.keys : kv_.values),
        chunk_(keys ? call.k : call.v),
        span_(kv_.spans[sequence]),
        keys_(keys),
        sequence_(sequence),
        head_(head),
        coded_(coded_before(pool_, span_)) {}

  // Whether the page can be read with bytes as weights.
  bool has_coarse_form(int page) const {
    return code_bits(pool_.format) < 8 && !(keys_ && is_fp4(pool_.format)) && page * kPageTokens < coded_;
  }

  // Scores the keys, or sums the values, of the tokens in `range`. `next` is the page that will be read after this one.
  void read(int page, int next, Range range, bool fine, Query* queries, int rows) const {
    const int base = page * kPageTokens, sinks = is_pack(pool_.format) ? min(kSinkTokens, span_.length) - base : 0;
    const int coded = max(coded_ - base, sinks), stored = span_.length - base;
    const auto part = [&](int first, int last) { return Range{max(first, range.first), min(last, range.last)}; };

    // The codes come first, because the integer stages set all 64 scores.
    if (const Range tokens = part(sinks, coded); tokens.first < tokens.last) {
      read_codes(page, next * kPageTokens < coded_ ? next : page, tokens, fine, queries, rows);
    }
    for (const Range tokens : {part(0, sinks), part(coded, stored)}) {
      if (tokens.first >= tokens.last) continue;
      const uint8_t* first = exact_row_of(pool_, span_, head_, base + tokens.first);
      read_floats(
          {pool_.exact.type, pool_.width, tokens, first, pool_.exact.token_stride, 1, after_exact(base + tokens.first)},
          queries, rows);
    }
    if (const Range tokens = part(stored, kPageTokens); tokens.first < tokens.last) {
      const uint8_t* first = row_of(chunk_, span_, head_, tokens.first - stored);
      read_floats({chunk_.type, pool_.width, tokens, first, chunk_.token_stride, 1, uintptr_t(first)}, queries, rows);
    }
  }

 private:
  void read_codes(int page, int next, Range tokens, bool fine, Query* queries, int rows) const {
    const Format format = pool_.format;
    const uint8_t* codes = page_of(kv_, pool_, sequence_, head_, page);
    const uintptr_t ahead = uintptr_t(page_of(kv_, pool_, sequence_, head_, next));
    const bool scaled = format == Format::kFp8E4M3 || format == Format::kFp8E5M2 || format == Format::kNvfp4;
    const float scale = scaled ? pool_.scale[head_] : 1;
    const IntegerPage integers{format, pool_.width, codes, ahead, scale};
    if (is_fp4(format)) {
      with_rows(rows, [&](auto count) {
        if (keys_) return score_fp4<count>(integers, queries);
        fine ? sum_fp4<true, count>(integers, tokens, queries) : sum_fp4<false, count>(integers, tokens, queries);
      });
    } else if (is_integer(format)) {
      with_precision(code_bits(format), fine, [&](auto bits, auto precise) {
        with_rows(rows, [&](auto count) {
          if (keys_) return score_integers<bits, precise, count>(integers, queries);
          sum_integers<bits, precise, count>(integers, tokens, queries);
        });
      });
    } else {
      const int stride = pool_.width * code_bits(format) / 8;
      const float unit = format == Format::kFp8E4M3 ? scale * kE4M3Factor : scale;
      read_floats({format, pool_.width, tokens, codes + tokens.first * stride, stride, unit, ahead}, queries, rows);
    }
  }

  void read_floats(const FloatRows& source, Query* queries, int rows) const {
    with_float_format(source.format, [&](auto format) {
      with_rows(rows, [&](auto count) {
        keys_ ? score_floats<format, count>(source, queries) : sum_floats<format, count>(source, queries);
      });
    });
  }

  // While exact keys are scored their values are fetched, and while those are summed, the next page's keys.
  uintptr_t after_exact(int position) const {
    const Pool& other = keys_ ? kv_.values : kv_.keys;
    const int next = keys_ ? position : (position / kPageTokens + 1) * kPageTokens;
    const bool exists = is_pack(other.format) && next < span_.length;
    return uintptr_t(exact_row_of(exists ? other : pool_, span_, head_, exists ? next : position));
  }

  const PagedKV& kv_;
  const Pool& pool_;
  const Tensor& chunk_;
  const Span& span_;
  const bool keys_;
  const int sequence_, head_, coded_;
};

}  // namespace kvpack::KVPACK_ISA
