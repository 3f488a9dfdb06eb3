#include "attention/args.h"
#include "common/call.h"

namespace jk {

JK_CONSTANT(attention_narrowest_tile, kNarrowestTile);
JK_CONSTANT(attention_partial_padding, kPartialPadding);
JK_CONSTANT(attention_decode_rows, kDecodeRows);
JK_CONSTANT(attention_shortest_piece, kShortestPiece);
JK_CONSTANT(attention_widest_tile, kWideValueDim);
JK_CONSTANT(attention_first_piece_keys, kFirstPieceKeys);
JK_CONSTANT(attention_pieces_a_doubling, kPiecesADoubling);
JK_CONSTANT(attention_piece_record_bytes, kPieceRecordBytes);

static AttentionArgs ReadQueriesAndResults(const PagedCache& cache, const Call& call) {
  const Buffer q = call.In("q");
  AttentionArgs args;
  args.cache = cache;
  ReadAttentionArgs(call, args);
  args.out = call.Out("out").Expect(q.dtype, q.leading(1) * cache.value_dim).data;
  args.lse = call.Out("lse").Expect(DType::kFloat32, q.leading(1)).as<float>();
  args.sinks = call.OptionalIn("sinks").Floats(args.heads);
  return args;
}

// The batches, tokens, group and page size must be set.
static void ReadSequences(const Call& call, AttentionArgs& args) {
  const Buffer tables = call.In("block_tables");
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
}

static void ReadPlan(const Call& call, const Buffer& plan, AttentionArgs& args) {
  const int64_t queries = call.Int("decode_queries");
  Require(
      InRange(queries - 1, args.starts ? Max(kDecodeRows / args.group, 1) : 1) && plan.size() > 0,
      "decode_queries is out of range, or the plan is empty");
  args.decode_queries = queries, args.plan_bytes = plan.size();
  args.plan = plan.Expect(DType::kUint8, args.plan_bytes).data;
}

static void AttendTo(const PagedCache& cache, const Call& call) {
  AttentionArgs args = ReadQueriesAndResults(cache, call);
  ReadSequences(call, args);
  args.slopes = call.OptionalIn("alibi_slopes").Floats(args.heads);
  args.exact = call.Has("exact") && call.Flag("exact");
  if (const Buffer plan = call.OptionalIn("plan")) ReadPlan(call, plan, args);
  const Buffer partials = call.OptionalOut("partials");
  args.partial_floats = partials.size();
  args.partials = partials.Expect(DType::kFloat32, args.partial_floats).as<float>();
  Attend(call.device, args);
}

JK_HANDLER(paged_attention) { AttendTo(ReadPagedCache(call, call.In("q").dtype), call); }

JK_HANDLER(plan_pieces) {
  const auto positive = [](int64_t value) -> int {
    Require(value > 0 && value < kMaxAttentionIndex, "a size is out of range");
    return value;
  };
  AttentionArgs args{DType::kFloat32};
  args.batches = positive(call.In("block_tables").leading(2));
  args.tokens = positive(call.Int("tokens"));
  positive(int64_t{args.batches} * args.tokens);
  args.heads = args.group = positive(call.Int("group"));
  args.cache.page_size = positive(call.Int("page_size"));
  args.cache.dtype = args.dtype, args.may_share = call.Flag("may_share");
  if (call.Has("window"))
    args.window = Max<int64_t>(Min<int64_t>(call.Int("window"), INT32_MAX), 1);
  ReadSequences(call, args);
  ReadPlan(call, call.Out("plan"), args);
  PlanPieces(call.device, args);
}

// Exact dense attention. Each token's key is a page, and each run of a segment a sequence.
JK_HANDLER(packed_attention) {
  AttentionArgs args = ReadQueriesAndResults(ReadPagedCache(call, call.In("q").dtype), call);
  const auto integers = [&](const Buffer& buffer, int64_t count) {
    return buffer.Expect(DType::kInt32, count).as<const int32_t>();
  };
  const Buffer lengths = call.In("context_lens");
  Require(args.batches == 1 && args.cache.page_size == 1 && !IsFp8(args.cache.dtype) &&
              lengths.size() > 0 && Max(lengths.size(), args.cache.pages) < kMaxAttentionIndex,
          "the packed sequences are inconsistent");
  args.exact = true, args.sequences = lengths.size(), args.capacity = args.cache.pages;
  args.lengths = integers(lengths, args.sequences);
  args.tables = integers(call.In("keys"), args.capacity);
  args.table_starts = integers(call.In("key_starts"), args.sequences);
  args.starts = integers(call.In("query_starts"), args.sequences + 1);
  args.live = integers(call.In("count"), 1);
  args.first_keys = integers(call.OptionalIn("first_keys"), args.tokens);
  Attend(call.device, args);
}

JK_HANDLER(latent_attention) {
  AttendTo(LatentPages(call.In("cache"), call.In("q").dtype, call.Int("value_dim")), call);
}

}  // namespace jk
