// Attention of each token over listed slots of DeepSeek-V4's caches. A row is both key and value.
#pragma once

#include "attention/args.h"
#include "common/dsv4_pages.h"

namespace jk {

struct SlotList {
  static constexpr int kNone = -1;

  Dsv4Pages pages;
  const int32_t* slots = nullptr;  // [tokens, count]
  int count = 0;

  JK_INLINE int At(int token, int i) const { return slots[int64_t{token} * count + i]; }
};

// Both lists join one softmax.
struct SlotLists {
  SlotList main, extra;
};

// `args` gives the queries, results and options: one KV head, and one query for each sequence.
void Dsv4SparseAttention(const Device& device, const AttentionArgs& args, const SlotLists& lists);

// Some of a token's heads. None of its keys needs a positional mask.
JK_INLINE QueryBlock HeadBlock(const AttentionArgs& args, int token, int first_head, int heads) {
  QueryBlock block = {};
  block.first_token = token, block.first_row = first_head;
  block.rows = Min(heads, args.heads - first_head);
  block.clear_end = INT32_MAX;
  return block;
}

}  // namespace jk
