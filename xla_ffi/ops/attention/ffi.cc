#include <algorithm>

#include "common/call.h"
#include "ops/attention/attention.h"
#include "ops/attention/gpu_layout.h"

namespace jk {
namespace {

using Args = DenseAttentionArgs;

void ReadShapes(const Buffer& q, const Buffer& k, const Buffer& v, Args& args) {
  Require(IsFloat(q.dtype) && q.size() > 0 && k.size() > 0 && v.size() > 0,
          "q, k and v must be floats, and not empty");
  Require(Max(q.leading(1), k.leading(1)) < Args::kMaxRows &&
              Max(q.dim(-3), k.dim(-3)) < Args::kMaxLength &&
              Max(q.dim(-1), v.dim(-1)) < Args::kMaxDim,
          "an axis of q, k or v is too long");
  args.dtype = q.dtype, args.batches = q.leading(3);
  args.queries = q.dim(-3), args.heads = q.dim(-2), args.head_dim = q.dim(-1);
  args.keys = k.dim(-3), args.kv_heads = k.dim(-2), args.value_dim = v.dim(-1);
  Require(k.leading(3) == args.batches && args.heads % args.kv_heads == 0, "k does not fit q");
  args.group = args.heads / args.kv_heads;
  args.q = q.data;
  args.k = k.Expect(q.dtype, k.leading(1) * args.head_dim).data;
  args.v = v.Expect(q.dtype, k.leading(1) * args.value_dim).data;
}

// A query sees up to `left` keys before its own position, and `right` after it.
void ReadBand(const Call& call, Args& args) {
  const int64_t origin = call.Flag("align_ends") ? args.keys - args.queries : 0;
  const auto reach = [&](const char* side) {
    return std::clamp<int64_t>(call.Has(side) ? call.Int(side) : INT32_MAX, INT32_MIN, INT32_MAX);
  };
  args.lowest = std::clamp<int64_t>(origin - reach("left"), -args.queries, args.keys);
  args.highest = std::clamp<int64_t>(origin + reach("right"), -args.queries, args.keys);
}

AttentionMask ReadMask(const Buffer& buffer, const Buffer& q, const Args& args) {
  AttentionMask mask;
  if (!buffer) return mask;
  Require(buffer.rank == q.rank, "mask must have as many axes as q");
  const auto length = [&](int axis, int whole) -> int {
    Require(buffer.dim(axis) == 1 || buffer.dim(axis) == whole, "mask does not broadcast");
    return buffer.dim(axis);
  };
  mask.data = buffer.Expect(DType::kBool, buffer.size()).as<const uint8_t>();
  mask.heads = length(-3, args.heads), mask.queries = length(-2, args.queries);
  mask.keys = length(-1, args.keys);

  for (int axis = 0, runs = 0, outer = args.batches; axis < q.rank - 3; ++axis) {
    const int size = length(axis, q.dim(axis)), inner = outer / q.dim(axis);
    if (size > 1) {
      if (runs == 0 || mask.runs[runs - 1].stride != outer) ++runs;
      Require(runs <= AttentionMask::kMaxRuns, "mask broadcasts over too many separate axes");
      mask.runs[runs - 1] = {inner, mask.runs[runs - 1].size * size};
      mask.planes *= size;
    }
    outer = inner;
  }
  return mask;
}

void Read(const Call& call, const Buffer& out, const Buffer& lse, Args& args) {
  const Buffer q = call.In("q"), k = call.In("k");
  ReadShapes(q, k, call.In("v"), args);
  args.out = out.Expect(q.dtype, q.leading(1) * args.value_dim).data;
  args.lse = lse.Expect(DType::kFloat32, q.leading(1)).as<float>();
  args.scale = call.Float("scale");
  args.softcap = call.Has("softcap") ? call.Float("softcap") : 0;
  args.sinks = call.OptionalIn("sinks").Floats(args.heads);

  ReadBand(call, args);
  const Buffer query_ids = call.OptionalIn("query_segments");
  const Buffer key_ids = call.OptionalIn("key_segments");
  Require(bool(query_ids) == bool(key_ids), "segments are for both queries and keys");
  args.query_segments = query_ids.Expect(DType::kInt32, q.leading(2)).as<const int32_t>();
  args.key_segments = key_ids.Expect(DType::kInt32, k.leading(2)).as<const int32_t>();
  args.mask = ReadMask(call.OptionalIn("mask"), q, args);

  const Buffer scratch = call.Out("scratch");
  args.scratch_bytes = scratch.size();
  args.scratch = scratch.Expect(DType::kUint8, args.scratch_bytes).data;
}

}  // namespace

JK_CONSTANT(attention_cell, gpu::kCell);
JK_CONSTANT(attention_item_rows, gpu::kItemRows);
JK_CONSTANT(attention_item_bytes, sizeof(gpu::Item));
JK_CONSTANT(attention_span_bytes, sizeof(gpu::ColumnRange));
JK_CONSTANT(attention_id_range_bytes, sizeof(gpu::IdRange));
JK_CONSTANT(attention_statistics_bytes, sizeof(gpu::CellStatistics));
JK_CONSTANT(attention_scratch_alignment, gpu::kScratchAlignment);

JK_HANDLER(attention) {
  DenseAttentionArgs args;
  Read(call, call.Out("out"), call.Out("lse"), args);
  Attention(call.device, args);
}

JK_HANDLER(attention_backward) {
  const Buffer out = call.In("out"), lse = call.In("lse");
  AttentionBackwardArgs args;
  Read(call, out, lse, args);
  args.out_grad = call.In("out_grad").ExpectLike(out).data;
  args.lse_grad = call.OptionalIn("lse_grad").ExpectLike(lse).as<const float>();
  args.q_grad = call.Out("q_grad").ExpectLike(call.In("q")).data;
  args.k_grad = call.Out("k_grad").ExpectLike(call.In("k")).data;
  args.v_grad = call.Out("v_grad").ExpectLike(call.In("v")).data;
  AttentionBackward(call.device, args);
}

}  // namespace jk
