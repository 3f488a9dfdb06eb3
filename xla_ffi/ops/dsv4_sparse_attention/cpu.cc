#include <algorithm>

#include "attention/cpu_pages.h"
#include "ops/dsv4_sparse_attention/dsv4_sparse_attention.h"

namespace jk {
namespace cpu {
namespace {

using Pages = Dsv4Pages;

void ReadSlot(const Pages& pages, int slot, float* to) {
  if (!pages.Holds(slot)) return std::fill(to, to + Pages::kWidth, NaN());
  const Pages::Token token = pages.At(slot);
  for (int d = 0; d < Pages::kQuantized; d += kLanes) {
    Store(to + d,
          Load(token.quantized() + d) * Pages::DecodeScale(token.scales[d / Pages::kGroup]));
  }
  for (int d = 0; d < Pages::kRotary; d += kLanes) {
    Store(to + Pages::kQuantized + d, Load(token.rotated() + d));
  }
}

// Absent slots are left out of the tiles, so nothing needs a mask.
void AttendHeads(const AttentionArgs& args, const SlotLists& lists, const QueryBlock& block,
                 Arena arena) {
  BlockAttention attention(QueriesOf(args), RowsOf(args, block), arena);
  const RowTerms terms(args, block);
  const Matrix tile = attention.tile;
  int keys = 0;
  const auto flush = [&] {
    attention.Score(keys);
    terms.Adjust(0, keys, attention.scores);
    attention.Absorb(keys);
    attention.AddValues(Transposed(tile), keys);
    keys = 0;
  };
  for (const SlotList& list : {lists.main, lists.extra}) {
    for (int i = 0; i < list.count; ++i) {
      const int slot = list.At(block.first_token, i);
      if (slot != SlotList::kNone) ReadSlot(list.pages, slot, tile[keys++]);
      if (keys == kBlockKeys) flush();
    }
  }
  if (keys > 0) flush();
  attention.Finish();
}

}  // namespace
}  // namespace cpu

void Dsv4SparseAttention(const Device& device, const AttentionArgs& args, const SlotLists& lists) {
  const cpu::Arenas arenas = cpu::ArenasOf(args);
  const int64_t blocks = CeilDiv(args.heads, cpu::kBlockRows), tasks = args.tokens * blocks;
  arenas.Run(device, tasks, tasks * cpu::kChunkCost, [&](int64_t task, cpu::Arena arena) {
    const int first_head = task % blocks * cpu::kBlockRows;
    cpu::AttendHeads(args, lists, HeadBlock(args, task / blocks, first_head, cpu::kBlockRows),
                     arena);
  });
}

}  // namespace jk
