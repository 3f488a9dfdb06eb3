#include "common/call.h"
#include "ops/paged_attention/paged_attention.h"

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

JK_HANDLER(paged_attention) {
  const Buffer q = call.In("q"), tables = call.In("block_tables");
  AttentionArgs args;
  args.cache = ReadPagedCache(call, q.dtype);
  ReadAttentionArgs(call, args);
  args.out = call.Out("out").ExpectLike(q).data;
  args.lse = call.Out("lse").Expect(DType::kFloat32, q.leading(1)).as<float>();

  const int64_t sequences = args.batches * tables.dim(-2), width = tables.dim(-1);
  Require(sequences + args.batches < kMaxAttentionIndex && width < kMaxAttentionIndex,
          "block_tables is too large");
  args.sequences = tables.dim(-2), args.table_width = width;
  args.capacity = Min<int64_t>(width * args.cache.page_size, kMaxAttentionIndex);
  args.tables = tables.Expect(DType::kInt32, sequences * width).as<const int32_t>();
  args.lengths = call.In("context_lens").Expect(DType::kInt32, sequences).as<const int32_t>();
  const Buffer starts = call.OptionalIn("query_starts");
  args.starts = starts.Expect(DType::kInt32, sequences + args.batches).as<const int32_t>();
  Require(starts || args.tokens == args.sequences, "decode takes one query for each sequence");
  args.slopes = call.OptionalIn("alibi_slopes").Floats(args.heads);
  args.sinks = call.OptionalIn("sinks").Floats(args.heads);
  const Buffer partials = call.OptionalOut("partials");
  args.partial_floats = partials.size();
  args.partials = partials.Expect(DType::kFloat32, args.partial_floats).as<float>();
  Attend(call.device, args);
}

}  // namespace jk
