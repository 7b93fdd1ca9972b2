// What the kernel is given. `kvpack/backends/cuda/sweep.py` fills the same structures.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

constexpr int kPageTokens = 64, kSinkTokens = 4;

// `Span` of kvpack/backends/call.py.
struct Span {
  int slot, start, length, sealed, seal_to, offset, tokens;
};

struct Pool {
  const u8* pages;
  const int* heads;  // [kv_heads][2] if the heads differ in bits: each page's offset / 16 in a block, and its bits
  i64 block_stride, head_stride;
};

struct Arguments {
  const void* q;
  float* workspace;  // as in kvpack/backends/triton/device/attention.py
  Pool keys, values;
  const float* balance;
  const Span* spans;
  const int* table;
  i64 q_batch_stride, q_head_stride, q_token_stride;
  i64 balance_slot_stride;  // 0 if the statistics are frozen
  i64 table_stride;
  float scale, softcap;  // 0 for no cap
  int row_tokens, group, after_stored, window, chunk, least_share;
};
