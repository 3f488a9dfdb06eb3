#include "common/call.h"
#include "ops/dsv4_sparse_attention/dsv4_sparse_attention.h"

namespace jk {
namespace {

SlotList ReadList(const Buffer& cache, const Buffer& slots, int64_t tokens) {
  if (!slots) return {};
  const int64_t count = slots.dim(-1);
  Require(cache && count < kMaxAttentionIndex / 2, "indices are too many, or have no cache");
  return {ReadDsv4Pages(cache), slots.Expect(DType::kInt32, tokens * count).as<const int32_t>(),
          static_cast<int>(count)};
}

}  // namespace

JK_HANDLER(dsv4_sparse_attention) {
  const Buffer q = call.In("q");
  const int64_t tokens = q.leading(2);
  AttentionArgs args;
  args.cache.heads = 1, args.cache.head_dim = args.cache.value_dim = Dsv4Pages::kWidth;
  ReadAttentionArgs(call, args);
  args.batches = 1, args.tokens = args.sequences = tokens;
  args.out = call.Out("out").ExpectLike(q).data;
  args.lse = call.Out("lse").Expect(DType::kFloat32, q.leading(1)).as<float>();
  args.sinks = call.OptionalIn("sinks").Floats(args.heads);
  Dsv4SparseAttention(
      call.device, args,
      {ReadList(call.In("cache"), call.In("indices"), tokens),
       ReadList(call.OptionalIn("extra_cache"), call.OptionalIn("extra_indices"), tokens)});
}

}  // namespace jk
