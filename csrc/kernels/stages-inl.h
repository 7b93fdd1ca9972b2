// Picks the stage for a format and a number of rows, and finds where each token of a page lies.
#pragma once

#include "kernels/float_stages-inl.h"
#include "kernels/fp4_stages-inl.h"

namespace kvpack::KVPACK_ISA {

struct IntegerStages {
  void (*score)(const IntegerPage&, Digit, Query*);
  void (*sum)(const IntegerPage&, Query*);
};

struct FloatStages {
  void (*score)(const FloatRows&, Query*);
  void (*sum)(const FloatRows&, Query*);
};

// Each table is indexed by the number of rows, less one.
template <class Indices>
struct StageTables;

template <int... kIndex>
struct StageTables<std::integer_sequence<int, kIndex...>> {
  template <int kBits>
  static const IntegerStages* of_bits() {
    static constexpr IntegerStages kTable[] = {{score_integers<kBits, kIndex + 1>, sum_integers<kBits, kIndex + 1>}...};
    return kTable;
  }
  static const IntegerStages* of_fp4() {
    static constexpr IntegerStages kTable[] = {{score_fp4<kIndex + 1>, sum_fp4<kIndex + 1>}...};
    return kTable;
  }
  template <Dtype kDtype>
  static const FloatStages* of_dtype() {
    static constexpr FloatStages kTable[] = {{score_floats<kDtype, kIndex + 1>, sum_floats<kDtype, kIndex + 1>}...};
    return kTable;
  }
};

// Null for the formats that hold floats.
inline const IntegerStages* integer_stages(const Format& format) {
  using Tables = StageTables<std::make_integer_sequence<int, kIntegerRows>>;
  if (has_float_rows(format.family)) return nullptr;
  if (format.family == Family::kFp4) return Tables::of_fp4();
  if (format.bits == 2) return Tables::of_bits<2>();
  if (format.bits == 3) return Tables::of_bits<3>();
  if (format.bits == 4) return Tables::of_bits<4>();
  if (format.bits == 5) return Tables::of_bits<5>();
  if (format.bits == 6) return Tables::of_bits<6>();
  if (format.bits == 8) return Tables::of_bits<8>();
  __builtin_trap();  // lay_out_heads refuses any other width
}

inline const FloatStages* float_stages(Dtype dtype) {
  using Tables = StageTables<std::make_integer_sequence<int, kBlockRows>>;
  if (dtype == Dtype::kFloat32) return Tables::of_dtype<Dtype::kFloat32>();
  if (dtype == Dtype::kFloat16) return Tables::of_dtype<Dtype::kFloat16>();
  if (dtype == Dtype::kBFloat16) return Tables::of_dtype<Dtype::kBFloat16>();
  return dtype == Dtype::kFp8E4M3 ? Tables::of_dtype<Dtype::kFp8E4M3>() : Tables::of_dtype<Dtype::kFp8E5M2>();
}

// Whether a query meets these keys as bytes, and so has a low digit.
constexpr bool has_query_digits(const Format& keys) { return keys.family == Family::kPack && keys.bits < 8; }

// The keys or the values of one sequence and head. Ranges count from the start of a page.
class Side {
 public:
  Side(const Call& call, bool keys, int sequence, int head)
      : kv_(call.kv),
        pool_(keys ? kv_.keys : kv_.values),
        chunk_(keys ? call.k : call.v),
        span_(kv_.spans[sequence]),
        format_(format_of(pool_, head)),
        integer_stages_(integer_stages(format_)),
        keys_(keys),
        sequence_(sequence),
        head_(head),
        sinks_(has_exact_rows(pool_) ? min(kSinkTokens, span_.length) : 0),
        coded_(max(coded_before(pool_, span_), sinks_)),
        scale_(has_static_scale(format_) ? pool_.scale[head] : 1) {}

  const Format& format() const { return format_; }
  bool has_codes(int page) const { return max(page * kPageTokens, sinks_) < coded_; }

  // Scores the keys, or sums the values, of the tokens in `range`. `next` is the page that will be read after this one.
  KVPACK_INLINE void read(int page, int next, Range range, Query* queries, int rows) const {
    // The codes come first, because the integer stages set all 64 scores.
    const Range coded = within(range, page, sinks_, coded_);
    if (coded.first < coded.last) read_codes(page, has_codes(next) ? next : page, coded, kHigh, queries, rows);
    if (coded.last - coded.first < kPageTokens) read_exact(page, range, queries, rows);
  }

  // Corrects the scores that `read` set from codes, if the query has digits.
  void add_low_digit(int page, Range range, Query* queries, int rows) const {
    const Range coded = within(range, page, sinks_, coded_);
    if (coded.first < coded.last) read_codes(page, page, coded, kLow, queries, rows);
  }

 private:
  // The part of `range` that lies between two positions.
  static Range within(Range range, int page, int first, int last) {
    return {max(first - page * kPageTokens, range.first), min(last - page * kPageTokens, range.last)};
  }

  KVPACK_INLINE void read_codes(int page, int next, Range tokens, Digit digit, Query* queries, int rows) const {
    const uint8_t* codes = page_of(kv_, pool_, sequence_, head_, page);
    const uintptr_t ahead = uintptr_t(page_of(kv_, pool_, sequence_, head_, next));
    if (integer_stages_) {
      const IntegerPage integers{format_, pool_.width, scale_, codes, tokens, ahead, kDither.of_page(page)};
      for (int r = 0; r < rows; r += kIntegerRows) {
        const IntegerStages& stages = integer_stages_[min(rows - r, kIntegerRows) - 1];
        keys_ ? stages.score(integers, digit, queries + r) : stages.sum(integers, queries + r);
      }
    } else {
      const int stride = pool_.width * format_.bits / 8;
      const float unit = format_.dtype == Dtype::kFp8E4M3 ? scale_ * kE4M3Factor : scale_;
      read_floats(format_.dtype, {pool_.width, tokens, codes + tokens.first * stride, stride, unit, ahead}, queries,
                  rows);
    }
  }

  // The sinks, the ring and the new chunk.
  void read_exact(int page, Range range, Query* queries, int rows) const {
    const int base = page * kPageTokens, width = pool_.width;
    for (const Range tokens : {within(range, page, 0, sinks_), within(range, page, coded_, span_.length)}) {
      if (tokens.first >= tokens.last) continue;
      const uint8_t* first = exact_row_of(pool_, span_, head_, base + tokens.first);
      const uintptr_t ahead = after_exact(base + tokens.first);
      read_floats(pool_.exact.type, {width, tokens, first, pool_.exact.token_stride, 1, ahead}, queries, rows);
    }
    if (const Range tokens = within(range, page, span_.length, INT32_MAX); tokens.first < tokens.last) {
      const uint8_t* first = row_of(chunk_, span_, head_, base + tokens.first - span_.length);
      read_floats(chunk_.type, {width, tokens, first, chunk_.token_stride, 1, uintptr_t(first)}, queries, rows);
    }
  }

  void read_floats(Dtype dtype, const FloatRows& source, Query* queries, int rows) const {
    const FloatStages& stages = float_stages(dtype)[rows - 1];
    keys_ ? stages.score(source, queries) : stages.sum(source, queries);
  }

  // While exact keys are scored their values are fetched, and while those are summed, the next page's keys.
  uintptr_t after_exact(int position) const {
    const Pool& other = keys_ ? kv_.values : kv_.keys;
    const int next = keys_ ? position : (position / kPageTokens + 1) * kPageTokens;
    const bool exists = has_exact_rows(other) && next < span_.length;
    return uintptr_t(exact_row_of(exists ? other : pool_, span_, head_, exists ? next : position));
  }

  const PagedKV& kv_;
  const Pool& pool_;
  const Tensor& chunk_;
  const Span& span_;
  const Format& format_;
  const IntegerStages* const integer_stages_;
  const bool keys_;
  const int sequence_, head_;
  const int sinks_, coded_;  // the positions between these two are read from codes
  const float scale_;
};

}  // namespace kvpack::KVPACK_ISA
