// How a warp is laid out, which is as the integer matrix instructions want it: 8 rows of 4 threads.
//
// A warp serves four queries. While codes are multiplied, a row has an eighth of the lanes of a page (its tokens for
// keys, its channels for values), and a column has a quarter of the depth. Everywhere else, a column has one query.
#pragma once

#include "ptx.cuh"

#define KVPACK_FOR(i, count) KVPACK_UNROLL for (int i = 0; i < (count); i++)

constexpr int kQueries = 4, kRows = 8;

KVPACK_DEVICE int row() { return threadIdx.x % 32 / kQueries; }
KVPACK_DEVICE int column() { return threadIdx.x % kQueries; }

KVPACK_DEVICE float sum_of_rows(float x) {
  KVPACK_FOR(bit, 3) x += shuffle_xor(x, kQueries << bit);
  return x;
}

KVPACK_DEVICE float max_of_rows(float x) {
  KVPACK_FOR(bit, 3) x = fmaxf(x, shuffle_xor(x, kQueries << bit));
  return x;
}

// Of numbers without a sign, compared by their bits so that a NaN wins.
template <int kCount>
KVPACK_DEVICE float largest_of_rows(const float (&x)[kCount], float floor) {
  u32 bits = as_bits(floor);
  KVPACK_FOR(i, kCount) bits = max(bits, as_bits(x[i]));
  KVPACK_FOR(bit, 3) bits = max(bits, shuffle_xor(bits, kQueries << bit));
  return as_float(bits);
}
