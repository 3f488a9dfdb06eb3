#include "attention/args.h"
#include "common/call.h"

namespace jk {

JK_CONSTANT(attention_narrowest_tile, kNarrowestTile);
JK_CONSTANT(attention_partial_padding, kPartialPadding);
JK_CONSTANT(attention_decode_rows, kDecodeRows);
JK_CONSTANT(attention_shortest_piece, kShortestPiece);
JK_CONSTANT(attention_widest_tile, kWideValueDim);

static void AttendTo(const PagedCache& cache, const Call& call) {
  const Buffer q = call.In("q"), tables = call.In("block_tables");
  AttentionArgs args;
  args.cache = cache;
  ReadAttentionArgs(call, args);
  args.out = call.Out("out").Expect(q.dtype, q.leading(1) * cache.value_dim).data;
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

JK_HANDLER(paged_attention) { AttendTo(ReadPagedCache(call, call.In("q").dtype), call); }

JK_HANDLER(latent_attention) {
  AttendTo(LatentPages(call.In("cache"), call.In("q").dtype, call.Int("value_dim")), call);
}

}  // namespace jk
