// Picks the stage for a format and a number of rows, and finds where each token of a page lies.
#pragma once

#include "kernels/float_stages-inl.h"
#include "kernels/fp4_stages-inl.h"
#include "kernels/fp8_stages-inl.h"

namespace kvpack::KVPACK_ISA {

struct IntegerStages {
  void (*score)(const IntegerRun&, Digit, Block);
  void (*sum)(const IntegerRun&, Block);
};

struct FloatStages {
  void (*score)(const FloatRows&, Block);
  void (*sum)(const FloatRows&, Block);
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

// How many pages ahead memory is asked for integer codes, and for their ends, which a whole run needs at its start.
constexpr int pages_ahead(int bits) { return bits < 8 ? 4 : 1; }
constexpr int kEndsAhead = 6;

// The keys or the values of one sequence and head. Ranges count from the start of a page.
class Side {
 public:
  // No page from `end_page` on will be read.
  Side(const Call& call, bool keys, int sequence, int head, int end_page)
      : call_(call),
        kv_(call.kv),
        pool_(keys ? kv_.keys : kv_.values),
        chunk_(keys ? call.k : call.v),
        span_(kv_.spans[sequence]),
        format_(format_of(pool_, head)),
        integer_stages_(integer_stages(format_)),
        keys_(keys),
        head_(head),
        sinks_(has_exact_rows(pool_) ? min(kSinkTokens, span_.length) : 0),
        coded_(max(coded_before(pool_, span_), sinks_)),
        end_page_(coded_ > sinks_ ? min(end_page, (coded_ + kPageTokens - 1) / kPageTokens) : 0),
        scale_(has_static_scale(format_) ? pool_.scale[head] : 1),
        blocks_(kv_.block_table + int64_t{sequence} * kv_.table_width),
        pages_(pool_.pages + pool_.heads[head].offset) {}

  const Format& format() const { return format_; }
  bool has_codes(int page) const { return page < end_page_; }
  Range coded_positions() const { return {sinks_, coded_}; }

  // Asks memory for what the stages do not read ahead of themselves: the end of a page's codes, and its scales.
  KVPACK_INLINE void prefetch_end(int page) const {
    if (!integer_stages_ || !has_codes(page)) return;
    const int quarters = quarters_read_ahead(format_.bits, format_.family == Family::kFp4);
    const int first = code_bytes(format_, pool_.width) / 4 * quarters;
    prefetch_bytes(codes_of(page) + first, page_bytes(format_, pool_.width, keys_) - first);
  }

  // Asks memory for all that would have been read ahead, if there had been pages before this one.
  void prefetch_start(int first_page) const {
    for (int i = 0; i < kEndsAhead; i++) {
      if (integer_stages_ && i < pages_ahead(format_.bits) && has_codes(first_page + i)) {
        prefetch_bytes(codes_of(first_page + i), page_bytes(format_, pool_.width, keys_));
      } else {
        prefetch_end(first_page + i);
      }
    }
  }

  // Scores the keys, or sums the values, of the tokens in the run's range.
  KVPACK_INLINE void read(const Run& run, const Block& block, int rows) const {
    // The codes come first, because the integer stages set all 64 scores.
    const Range coded = within(run, sinks_, coded_);
    if (coded.first < coded.last) read_codes({run.first_page, run.pages, coded}, kHigh, block, rows);
    if (coded.last - coded.first < kPageTokens) read_exact(run, block, rows);
  }

  // Corrects the scores that `read` set from codes, if the query has digits.
  void add_low_digit(const Run& run, const Block& block, int rows) const {
    const Range coded = within(run, sinks_, coded_);
    if (coded.first < coded.last) read_codes({run.first_page, run.pages, coded}, kLow, block, rows);
  }

 private:
  // The part of the run's range that lies between two positions.
  static Range within(const Run& run, int first, int last) {
    const int base = run.first_page * kPageTokens;
    return {max(first - base, run.range.first), min(last - base, run.range.last)};
  }

  const uint8_t* codes_of(int page) const { return pages_ + blocks_[page] * pool_.block_stride; }

  KVPACK_STAGE void read_codes(const Run& run, Digit digit, const Block& block, int rows) const {
    const auto later = [&](int page) { return uintptr_t(codes_of(min(run.first_page + page, end_page_ - 1))); };
    const uint8_t* codes[kRunPages];
    Ahead ahead[kRunPages];
    for (int i = 0; i < run.pages; i++)
      codes[i] = codes_of(run.first_page + i), ahead[i] = {later(i + pages_ahead(format_.bits)), later(i + 1)};
    if (integer_stages_) {
      const IntegerRun integers{run, format_, pool_.width, scale_, codes, ahead};
      for (int r = 0; r < rows; r += kIntegerRows) {
        const IntegerStages& stages = integer_stages_[min(rows - r, kIntegerRows) - 1];
        keys_ ? stages.score(integers, digit, block.from(0, r)) : stages.sum(integers, block.from(0, r));
      }
      return;
    }
#ifdef KVPACK_BFLOAT_DOTS
    if (run.range.last - run.range.first == kPageTokens && reads_as_bfloats(format_, pool_.width)) {
      const float scale = keys_ ? scale_ * call_.options.scale * kLog2E : scale_;
      const int digits = call_.q.type == Dtype::kBFloat16 ? 1 : 2;
      for (int i = 0; i < run.pages; i++) {
        read_fp8(keys_, {format_.dtype, pool_.width, digits, codes[i], scale, ahead[i].near}, block.from(i, 0), rows);
      }
      return;
    }
#endif
    const int stride = pool_.width * format_.bits / 8;
    const float unit = format_.dtype == Dtype::kFp8E4M3 ? scale_ * kE4M3Factor : scale_;
    for (int i = 0; i < run.pages; i++) {
      const FloatRows source{pool_.width, run.range, codes[i] + run.range.first * stride, stride, unit, ahead[i].near};
      if (kLanes == 8 && format_.bits == 8 && rows == kBlockRows) {
        format_.dtype == Dtype::kFp8E4M3 ? read_through_halves<Dtype::kFp8E4M3>(source, block.from(i, 0), rows)
                                         : read_through_halves<Dtype::kFp8E5M2>(source, block.from(i, 0), rows);
      } else {
        read_floats(format_.dtype, source, block.from(i, 0), rows);
      }
    }
  }

  // The sinks, the ring and the new chunk. The run is one page.
  KVPACK_STAGE void read_exact(const Run& run, const Block& block, int rows) const {
    const int base = run.first_page * kPageTokens, width = pool_.width;
    for (const Range tokens : {within(run, 0, sinks_), within(run, coded_, span_.length)}) {
      if (tokens.first >= tokens.last) continue;
      const uint8_t* first = exact_row_of(pool_, span_, head_, base + tokens.first);
      const uintptr_t ahead = after_exact(base + tokens.first);
      read_floats(pool_.exact.type, {width, tokens, first, pool_.exact.token_stride, 1, ahead}, block, rows);
    }
    if (const Range tokens = within(run, span_.length, INT32_MAX); tokens.first < tokens.last) {
      const uint8_t* first = row_of(chunk_, span_, head_, base + tokens.first - span_.length);
      read_floats(chunk_.type, {width, tokens, first, chunk_.token_stride, 1, uintptr_t(first)}, block, rows);
    }
  }

  void read_floats(Dtype dtype, const FloatRows& source, const Block& block, int rows) const {
    const FloatStages& stages = float_stages(dtype)[rows - 1];
    keys_ ? stages.score(source, block) : stages.sum(source, block);
  }

  // With AVX2, a full block's products would fill the processor's queue while they wait for FP8 to be widened.
  template <Dtype kDtype>
  KVPACK_STAGE void read_through_halves(const FloatRows& source, const Block& block, int rows) const {
    constexpr int kHalves = 8 * kMaxWidth;
    alignas(64) uint8_t halves[2 * kHalves];
    const int width = source.width, step = kHalves / width / kLanes * kLanes;
    uintptr_t ahead = source.ahead;
    for (int first = source.range.first; first < source.range.last; first += step) {
      const Range tokens{first, min(first + step, source.range.last)};
      const uint8_t* const from = source.row(first);
      const int count = (tokens.last - first) * width;
      KVPACK_UNROLL
      for (int at = 0; at < count; at += kStrip) store(halves + 2 * at, load_as_halves<kDtype>(from + at));
      read_floats(Dtype::kFloat16, {width, tokens, halves, 2 * width, source.scale, ahead}, block, rows);
      ahead += count;
    }
  }

  // While exact keys are scored their values are fetched, and while those are summed, the next page's keys.
  uintptr_t after_exact(int position) const {
    const Pool& other = keys_ ? kv_.values : kv_.keys;
    const int next = keys_ ? position : (position / kPageTokens + 1) * kPageTokens;
    const bool exists = has_exact_rows(other) && next < span_.length;
    return uintptr_t(exact_row_of(exists ? other : pool_, span_, head_, exists ? next : position));
  }

  const Call& call_;
  const PagedKV& kv_;
  const Pool& pool_;
  const Tensor& chunk_;
  const Span& span_;
  const Format& format_;
  const IntegerStages* const integer_stages_;
  const bool keys_;
  const int head_;
  const int sinks_, coded_;  // the positions between these two are read from codes
  const int end_page_;       // of the coded pages that will be read
  const float scale_;
  const int32_t* const blocks_;
  const uint8_t* const pages_;
};

}  // namespace kvpack::KVPACK_ISA
