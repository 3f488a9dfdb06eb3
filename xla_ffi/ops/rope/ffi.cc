#include "common/call.h"
#include "ops/rope/rope.h"

namespace jk {
namespace {

// The names of one group's buffers.
struct Names {
  const char *in, *out, *weight, *residual, *sum, *in_grad, *out_grad, *weight_grad, *sum_grad;
};
constexpr Names kNames[RopeArgs::kGroups] = {
    {"q", "q_out", "q_weight", "q_residual", "q_sum", "q_grad", "q_out_grad", "q_weight_grad",
     "q_sum_grad"},
    {"k", "k_out", "k_weight", "k_residual", "k_sum", "k_grad", "k_out_grad", "k_weight_grad",
     "k_sum_grad"},
    {"v", "v_out", "", "", "", "v_grad", "v_out_grad", "", ""},
};
constexpr int kQuery = 0, kKey = 1, kValue = 2;

int Narrow(int64_t count) {
  Require(InRange(count, 1 << 30), "a count is out of range");
  return count;
}

RopeArgs Start(const Call& call, DType dtype, int64_t tokens, int64_t shards, int64_t head_dim) {
  RopeArgs args{dtype, tokens * shards, Narrow(shards), Narrow(head_dim)};
  args.rotation = ReadRotation(call, tokens, head_dim);
  const bool normalize = call.Has("eps");
  if (normalize) args.eps = call.Float("eps"), args.weight_offset = call.Float("weight_offset");
  for (int g : {kQuery, kKey}) {
    args.groups[g].rotate = args.rotation.size > 0;
    args.groups[g].normalize = normalize;
    args.groups[g].weight = call.OptionalIn(kNames[g].weight).Floats(head_dim);
  }
  return args;
}

void SetHeads(RopeArgs& args, int g, int64_t heads) {
  HeadGroup& group = args.groups[g];
  group.heads = Narrow(heads);
  group.in_stride = group.out_stride = heads * args.head_dim;
}

// The data of a buffer that holds just the heads of group g.
void* Heads(const RopeArgs& args, int g, const Buffer& buffer) {
  return buffer.Expect(args.dtype, args.rows * args.groups[g].heads * args.head_dim).data;
}

// The same for a result, which only a group without heads may lack.
void* Result(const Call& call, const RopeArgs& args, int g, const char* name) {
  return Heads(args, g, args.groups[g].heads > 0 ? call.Out(name) : call.OptionalOut(name));
}

// For q and k, or their cotangents, in arrays of their own.
RopeArgs StartSeparate(const Call& call, const char* Names::* name) {
  const Buffer q = call.In(kNames[kQuery].*name), k = call.OptionalIn(kNames[kKey].*name);
  RopeArgs args = Start(call, q.dtype, q.leading(2), 1, q.dim(-1));
  SetHeads(args, kQuery, q.dim(-2));
  SetHeads(args, kKey, k ? k.dim(-2) : 0);
  args.groups[kQuery].in = q.data;
  args.groups[kKey].in = Heads(args, kKey, k);
  return args;
}

// For an array of packings [Q | K | V]. Gives where each group starts in a packing, in bytes.
RopeArgs StartPacked(const Call& call, const Buffer& packed, int64_t HeadGroup::* stride,
                     int64_t (&starts)[RopeArgs::kGroups]) {
  const int64_t heads = Narrow(call.Int("heads")), kv_heads = Narrow(call.Int("kv_heads"));
  const int64_t head_dim = Narrow(call.Int("head_dim")), width = (heads + 2 * kv_heads) * head_dim;
  Require(width > 0 && packed.dim(-1) % width == 0, "qkv is not whole packings");
  RopeArgs args = Start(call, packed.dtype, packed.leading(1), packed.dim(-1) / width, head_dim);
  int64_t start = 0;
  for (int g : {kQuery, kKey, kValue}) {
    SetHeads(args, g, g == kQuery ? heads : kv_heads);
    args.groups[g].*stride = width;
    starts[g] = args.rows > 0 ? start * SizeOf(packed.dtype) : 0;
    start += args.groups[g].heads * head_dim;
  }
  return args;
}

RopeArgs StartPackedForward(const Call& call) {
  const Buffer qkv = call.In("qkv");
  int64_t starts[RopeArgs::kGroups];
  RopeArgs args = StartPacked(call, qkv, &HeadGroup::in_stride, starts);
  for (int g : {kQuery, kKey, kValue}) args.groups[g].in = qkv.as<char>() + starts[g];
  return args;
}

void SendTo(const PagedCache& cache, const Call& call, RopeArgs& args) {
  Require(cache.head_dim == args.head_dim &&
              cache.heads == int64_t{args.groups[kKey].heads} * args.shards,
          "the cache's heads do not match");
  args.slots = call.In("slots").Expect(DType::kInt32, args.rotation.tokens).as<const int32_t>();
  args.cache_dtype = cache.dtype, args.pages = cache.pages, args.page_size = cache.page_size;
  args.groups[kKey].cache = cache.k, args.groups[kValue].cache = cache.v;
}

void SendToCache(const Call& call, RopeArgs& args) {
  PagedCache cache = ReadPagedCache(call, args.dtype);
  cache.k.data = call.InOut("k_cache").data, cache.v.data = call.InOut("v_cache").data;
  SendTo(cache, call, args);
}

void Forward(const Call& call) {
  RopeArgs args = StartSeparate(call, &Names::in);
  for (int g : {kQuery, kKey}) {
    HeadGroup& group = args.groups[g];
    group.out = Result(call, args, g, kNames[g].out);
    if (group.heads == 0) continue;
    group.residual = Heads(args, g, call.OptionalIn(kNames[g].residual));
    Require(!group.residual || args.rotation.pairing != Pairing::kDense,
            "a residual needs a table");
    if (group.residual) group.sum = Heads(args, g, call.Out(kNames[g].sum));
  }
  Rope(call.device, args);
}

void RunBackward(const Call& call, RopeArgs& args) {
  args.rotation.transposed = !args.rotation.transposed;
  if (!args.groups[kQuery].normalize) return Rope(call.device, args);
  for (int g : {kQuery, kKey}) {
    const Buffer weight_grad = call.OptionalOut(kNames[g].weight_grad);
    if (!weight_grad) continue;
    const Buffer partials = call.Out("partials");
    args.partial_rows = partials.dim(1);
    Require(args.partial_rows > 0, "partials is empty");
    const int64_t each = args.partial_rows * args.head_dim;
    args.groups[g].partials = partials.Expect(DType::kFloat32, 2 * each).as<float>() + g * each;
    args.groups[g].weight_grad = weight_grad.Expect(DType::kFloat32, args.head_dim).as<float>();
  }
  NormRopeBackward(call.device, args);
}

void Backward(const Call& call) {
  RopeArgs args = StartSeparate(call, &Names::out_grad);
  for (int g : {kQuery, kKey}) {
    HeadGroup& group = args.groups[g];
    group.out = Result(call, args, g, kNames[g].in_grad);
    if (group.heads == 0 || !group.normalize) continue;
    const Buffer sum = call.OptionalIn(kNames[g].sum);
    group.saved = Heads(args, g, sum ? sum : call.In(kNames[g].in));
    group.sum_grad = Heads(args, g, call.OptionalIn(kNames[g].sum_grad));
  }
  RunBackward(call, args);
}

}  // namespace

JK_HANDLER(rope) { Forward(call); }
JK_HANDLER(apply_rotary) { Forward(call); }
JK_HANDLER(qk_norm_rope) { Forward(call); }
JK_HANDLER(dsv4_q_norm_rope) { Forward(call); }
JK_HANDLER(rope_backward) { Backward(call); }
JK_HANDLER(apply_rotary_backward) { Backward(call); }
JK_HANDLER(qk_norm_rope_backward) { Backward(call); }
JK_HANDLER(dsv4_q_norm_rope_backward) { Backward(call); }

JK_HANDLER(rope_qkv) {
  RopeArgs args = StartPackedForward(call);
  for (int g : {kQuery, kKey, kValue}) args.groups[g].out = Heads(args, g, call.Out(kNames[g].out));
  Rope(call.device, args);
}

JK_HANDLER(rope_qkv_backward) {
  const Buffer grad = call.Out("qkv_grad");
  int64_t starts[RopeArgs::kGroups];
  RopeArgs args = StartPacked(call, grad, &HeadGroup::out_stride, starts);
  for (int g : {kQuery, kKey, kValue}) {
    HeadGroup& group = args.groups[g];
    group.in = Heads(args, g, call.In(kNames[g].out_grad));
    group.out = grad.as<char>() + starts[g];
    if (group.normalize) group.saved = call.In("qkv").ExpectLike(grad).as<char>() + starts[g];
  }
  RunBackward(call, args);
}

JK_HANDLER(rope_qkv_to_cache) {
  RopeArgs args = StartPackedForward(call);
  args.groups[kQuery].out = Heads(args, kQuery, call.Out("q_out"));
  SendToCache(call, args);
  Rope(call.device, args);
}

JK_HANDLER(write_kv) {
  const Buffer k = call.In("k");
  RopeArgs args = Start(call, k.dtype, k.leading(2), 1, k.dim(-1));
  for (int g : {kKey, kValue}) {
    SetHeads(args, g, k.dim(-2));
    args.groups[g].in = Heads(args, g, call.In(kNames[g].in));
  }
  SendToCache(call, args);
  Rope(call.device, args);
}

JK_HANDLER(write_latent) {
  const Buffer rows = call.In("rows");
  RopeArgs args = Start(call, rows.dtype, rows.leading(1), 1, rows.dim(-1));
  SetHeads(args, kKey, 1);
  args.groups[kKey].in = rows.data;
  SendTo(LatentPages(call.InOut("cache"), rows.dtype, rows.dim(-1)), call, args);
  Rope(call.device, args);
}

}  // namespace jk
