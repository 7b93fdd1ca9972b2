// Attention of a tile of query rows over a run of pages, with a running softmax between the two stages.
#pragma once

#include "isa.h"
#include "kernels/rotation-inl.h"
#include "kernels/softmax-inl.h"

namespace kvpack::KVPACK_ISA {

struct AttentionScratch {
  PageRow page_rows[kRunPages * kBlockRows];
  Query queries[kTileRows];
};

// Turns the query into weights for keys that are integers.
inline void round_query(const PagedKV& kv, const Tile& tile, Query& query) {
  const Format& format = format_of(kv.keys, tile.head);
  const int width = kv.keys.width;
  alignas(64) float rotated[kMaxWidth];
  float* const numbers = format.family == Family::kPack ? rotated : query.plain;
  if (format.family == Family::kPack) {
    const float* balance = balance_of(kv, tile.sequence, tile.head);
    for (int c = 0; c < width; c += kLanes)
      store(rotated + c, load<Floats>(query.plain + c) * load<Floats>(balance + c));
    rotate(rotated, width);
  }
  if (has_query_digits(format)) {
    for (const Digit digit : {kHigh, kLow}) round_query_to_bytes(rotated, width, format.bits, query.rounded[digit]);
    return;
  }
  RoundedQuery& words = query.rounded[kHigh];
  const Floats step = step_for_query<Weights::kWords>(numbers, width), inverse = inverse_of(step);
  words.step = step[0];
  if (format.family != Family::kFp4) {
    words.sum = round_query_to_words(numbers, width, inverse, words.slots);
    return;
  }
  for (int c = 0, index = 0; c < width; c += format.scale_block, index++) {
    const float sum = round_query_to_words(numbers + c, format.scale_block, inverse, words.slots + c);
    query.block_offsets[index] = sum == sum ? -kE2M1Zero * int32_t(sum) : 0;
  }
}

inline void begin_query(const Call& call, const Tile& tile, int row, Query& query) {
  const PagedKV& kv = call.kv;
  const Span& span = kv.spans[tile.sequence];
  const int group = int(call.q.heads / kv.kv_heads), width = kv.keys.width;
  query.top = query.alarm = kLowestScore, query.total = query.zero_point = Floats{};
  query.signal = splat(kLeastSignal), query.known_signal = query.noise = 0;
  query.visible = visible_to(call, span, row / group);
  for (int c = 0; c < kv.values.width; c += kLanes)
    store(query.sum + c, Floats{}), store(query.rotated_sum + c, Floats{});
  load_row(call.q.type, row_of(call.q, span, tile.head * group + row % group, row / group), width, query.plain);
#ifdef KVPACK_BFLOAT_DOTS
  if (reads_as_bfloats(format_of(kv.keys, tile.head), width)) round_query_to_bfloats(width, query);
#endif
  const Floats scale = splat(call.options.scale * kLog2E);
  for (int c = 0; c < width; c += kLanes) store(query.plain + c, load<Floats>(query.plain + c) * scale);
}

inline void continue_query(const float* partial, int width, Query& query) {
  for (int c = 0; c < width; c += kLanes) store(query.sum + c, load<Floats>(partial + c));
  query.top = partial[width], query.total[0] = partial[width + 1];
}

KVPACK_INLINE void attend_run(const Call& call, const Side& keys, const Side& values, const Run& run,
                              const Block& block, int rows, bool prefetches) {
  keys.read(run, block, rows);
  review_scores(call, keys, run, block, rows);
  const bool precise = values.format().bits >= 8 || !values.has_codes(run.first_page);
  for (int page = 0; page < run.pages; page++) {
    const int later = run.first_page + page + kEndsAhead;
    for (int r = 0; r < rows; r++) {
      if (prefetches && r == 0) keys.prefetch_end(later);
      if (prefetches && r == rows / 2) values.prefetch_end(later);
      precise ? weigh<true>(block.queries[r], block.rows_of(page)[r])
              : weigh<false>(block.queries[r], block.rows_of(page)[r]);
    }
  }
  values.read(run, block, rows);
}

inline void attend(const Call& call, const Tile& tile, Range part, float* partial, bool continues, void* scratch) {
  const PagedKV& kv = call.kv;
  const int first_page = part.first, last_page = part.last, width = kv.values.width;
  const Side keys(call, true, tile.sequence, tile.head, last_page),
      values(call, false, tile.sequence, tile.head, last_page);
  auto& [page_rows, queries] = *static_cast<AttentionScratch*>(scratch);
  keys.prefetch_start(first_page);
  for (int r = 0; r < tile.rows; r++) {
    begin_query(call, tile, tile.first_row + r, queries[r]);
    if (continues) continue_query(partial + r * partial_floats(width), width, queries[r]);
    if (keys.has_codes(first_page) && !has_float_rows(kv.keys.family)) round_query(kv, tile, queries[r]);
  }
  values.prefetch_start(first_page);

  // Pages go together if they are all codes, and all blocks see all of them.
  const Range key_codes = keys.coded_positions(), value_codes = values.coded_positions();
  const int first_whole = max(max(key_codes.first, value_codes.first), queries[tile.rows - 1].visible.first);
  const int last_whole = min(min(key_codes.last, value_codes.last), queries[0].visible.last);
  for (int page = first_page, pages; page < last_page; page += pages) {
    const int base = page * kPageTokens;
    pages = base < first_whole ? 1 : max(min(min(last_whole / kPageTokens, last_page) - page, kRunPages), 1);
    for (int r = 0; r < tile.rows; r += kBlockRows) {
      const int rows = min(kBlockRows, tile.rows - r);
      const Range range{max(queries[r].visible.first - base, 0),
                        min(queries[r + rows - 1].visible.last - base, kPageTokens)};
      if (range.first < range.last)
        attend_run(call, keys, values, {page, pages, range}, {queries + r, page_rows}, rows, r == 0);
    }
  }

  for (Query* query = queries; query < queries + tile.rows; query++, partial += partial_floats(width)) {
    float* const coded_sum = kv.values.family == Family::kPack ? query->rotated_sum : query->sum;
    const Floats zero_point = sum_lanes(query->zero_point);
    for (int c = 0; c < width; c += kLanes) store(coded_sum + c, load<Floats>(coded_sum + c) - zero_point);
    if (kv.values.family == Family::kPack && values.has_codes(first_page)) unrotate(query->rotated_sum, width);
    for (int c = 0; c < width; c += kLanes)
      store(partial + c, load<Floats>(query->sum + c) + load<Floats>(query->rotated_sum + c));
    partial[width] = query->top, partial[width + 1] = sum_lanes(query->total)[0];
  }
}

inline void finish(const Call& call, const Tile& tile, const float* partials, int count) {
  const Span& span = call.kv.spans[tile.sequence];
  const int group = int(call.q.heads / call.kv.kv_heads), width = call.kv.values.width;
  for (int r = 0; r < tile.rows; r++) {
    const int head = tile.head * group + (tile.first_row + r) % group, token = (tile.first_row + r) / group;
    const auto part = [&](int i) { return partials + (i * tile.rows + r) * partial_floats(width); };
    const float sink = call.options.sinks ? call.options.sinks[head] * kLog2E : -kInfinity;
    float top = sink;
    for (int i = 0; i < count; i++) top = max(top, part(i)[width]);

    alignas(64) float out[kMaxWidth];
    float total = exp2(splat(sink - top))[0];
    for (int c = 0; c < width; c += kLanes) store(out + c, Floats{});
    for (int i = 0; i < count; i++) {
      const Floats share = exp2(splat(part(i)[width] - top));
      total += share[0] * part(i)[width + 1];
      for (int c = 0; c < width; c += kLanes)
        store(out + c, fma(load<Floats>(part(i) + c), share, load<Floats>(out + c)));
    }
    const float inverse = total == 0 ? 0 : 1 / total;
    for (int c = 0; c < width; c += kLanes) store(out + c, load<Floats>(out + c) * inverse);
    store_row(call.out.type, out, width, 1, row_of(call.out, span, head, token));
    if (call.lse) {
      const int64_t batch = span.offset / call.q.tokens, first = span.offset % call.q.tokens;
      call.lse[(batch * call.q.heads + head) * call.q.tokens + first + token] = (top + __builtin_log2f(total)) / kLog2E;
    }
  }
}

}  // namespace kvpack::KVPACK_ISA
