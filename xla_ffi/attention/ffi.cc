#include "attention/args.h"
#include "attention/cpu_scratch.h"
#include "common/call.h"

namespace jk {

void ReadAttentionArgs(const Call& call, AttentionArgs& args) {
  const Buffer q = call.In("q");
  const PagedCache& cache = args.cache;
  Require(IsFloat(q.dtype) && q.rank >= 2, "q must be floats, [..., heads, head_dim]");
  Require(q.dim(-1) == cache.head_dim && cache.heads > 0 && q.dim(-2) % cache.heads == 0,
          "q does not fit the keys");
  Require(q.leading(1) < kMaxAttentionIndex, "too many queries for one call");
  args.dtype = q.dtype, args.q = q.data;
  args.batches = q.rank > 2 ? q.leading(3) : 1, args.tokens = q.rank > 2 ? q.dim(-3) : 1;
  args.heads = q.dim(-2);
  args.group = args.heads / cache.heads;
  args.scale = call.Float("scale");
  if (call.Has("softcap")) args.softcap = call.Float("softcap");
  if (call.Has("window")) args.window = Min<int64_t>(call.Int("window"), INT32_MAX);
  Require(args.window > 0, "window must be positive");

  const Buffer scratch = call.Out("scratch");
  args.scratch_rows = scratch.dim(0), args.scratch_floats = scratch.dim(1);
  Require(args.scratch_rows > 0, "scratch is empty");
  args.scratch =
      scratch.Expect(DType::kFloat32, args.scratch_rows * args.scratch_floats).as<float>();
}

JK_CONSTANT(attention_cpu_dim_step, cpu::kDimStep);
JK_CONSTANT(attention_cpu_arena_heads, cpu::kArenaHeads);
JK_CONSTANT(attention_cpu_arena_scores, cpu::kArenaScores);
JK_CONSTANT(attention_cpu_min_piece_keys, cpu::kMinPieceKeys);
JK_CONSTANT(attention_cpu_piece_statistics, cpu::kPieceStatistics);

}  // namespace jk
