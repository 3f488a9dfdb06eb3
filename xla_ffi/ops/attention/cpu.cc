// The forward pass. A task takes one block of rows through the keys that it sees.
#include "ops/attention/cpu_block.h"

namespace jk {
namespace cpu {
namespace {

void AttendBlock(const KeyHead& head, int first_row, Arena arena) {
  const DenseAttentionArgs& args = head.args;
  const Queries queries{args.dtype, args.q,        args.out,       args.lse,
                        args.heads, args.head_dim, args.value_dim, args.sinks};
  DenseBlock block(head, first_row, args.queries * args.group);
  BlockAttention attention(queries, block.rows, arena);
  const Positions all = block.Keys();
  for (int key = all.begin; key < all.end; key += kBlockKeys) {
    const Positions keys = block.Select({key, Min(key + kBlockKeys, all.end)});
    if (keys.empty()) continue;
    head.Read(args.k, args.head_dim, keys, attention.tile);
    attention.Score(keys.size());
    block.Adjust(keys.size(), attention.scores);
    attention.Absorb(keys.size());
    head.Read(args.v, args.value_dim, keys, attention.tile);
    const Strided values = Transposed(attention.tile);
    if (block.HidesSome() && !AllFinite(attention.tile, keys.size(), args.value_dim)) {
      attention.AddVisibleValues(values, keys.size(),
                                 [&](int row, int i) { return block.Visible(row, i); });
    } else {
      attention.AddValues(values, keys.size());
    }
  }
  attention.Finish();
}

}  // namespace
}  // namespace cpu

void Attention(const Device& device, const DenseAttentionArgs& args) {
  using namespace cpu;
  const Arenas arenas(args.scratch, args.scratch_bytes, Max(args.head_dim, args.value_dim));
  const int64_t blocks = CeilDiv(args.queries * args.group, kBlockRows);
  const int64_t cost = int64_t{args.batches} * args.queries * args.heads * Min(args.keys, 1 << 16);
  // Under a causal mask the last rows have the most work, and so go first.
  arenas.Run(device, blocks * args.batches * args.kv_heads, cost * 8,
             [&](int64_t task, Arena arena) {
               const int head = task / blocks;
               AttendBlock({args, head / args.kv_heads, head % args.kv_heads},
                           (blocks - 1 - task % blocks) * kBlockRows, arena);
             });
}

}  // namespace jk
