#include "common/call.h"
#include "ops/attention/attention.h"

namespace jk {
namespace {

void Read(const Call& call, const Buffer& out, const Buffer& lse, AttentionArgs& args) {
  const Buffer q = call.In("q"), k = call.In("k"), v = call.In("v").ExpectLike(k);
  Require(k.rank >= 3 && k.dtype == q.dtype && k.leading(3) == q.leading(3), "k does not fit q");
  Require(k.dim(-3) > 0 && Max(k.dim(-3), k.dim(-2) * k.dim(-1)) < 1 << PagedArray::kWholeHead,
          "an axis of k is empty or too long");
  PagedCache& cache = args.cache;
  cache.dtype = k.dtype, cache.pages = k.leading(3);
  cache.page_size = k.dim(-3), cache.heads = k.dim(-2), cache.head_dim = k.dim(-1);
  cache.k.head_stride = cache.head_dim;
  cache.k.token_stride = cache.heads * cache.k.head_stride;
  cache.k.page_stride = cache.page_size * cache.k.token_stride;
  cache.v = cache.k;
  cache.k.data = k.data, cache.v.data = v.data;

  ReadAttentionArgs(call, args);
  args.out = out.ExpectLike(q).data;
  args.lse = lse.Expect(DType::kFloat32, q.leading(1)).as<float>();
  args.sequences = 1, args.capacity = cache.page_size;
  args.causal = call.Flag("causal");
  const Buffer segments = call.OptionalIn("segment_ids");
  Require(!segments || args.tokens == args.capacity, "segments need as many queries as keys");
  args.segments = segments.Expect(DType::kInt32, q.leading(2)).as<const int32_t>();
}

}  // namespace

JK_HANDLER(attention) {
  AttentionArgs args;
  Read(call, call.Out("out"), call.Out("lse"), args);
  Attend(call.device, args);
}

JK_HANDLER(attention_backward) {
  const Buffer q = call.In("q"), k = call.In("k");
  AttentionBackwardArgs args;
  Read(call, call.In("out"), call.In("lse"), args);
  args.out_grad = call.In("out_grad").ExpectLike(q).data;
  args.q_grad = call.Out("q_grad").ExpectLike(q).data;
  args.k_grad = call.Out("k_grad").ExpectLike(k).data;
  args.v_grad = call.Out("v_grad").ExpectLike(k).data;
  AttentionBackward(call.device, args);
}

}  // namespace jk
