#include "ops/attention/gpu_pass.h"

namespace jk {
namespace {

using namespace gpu;

HeadArray OfQueries(const DenseAttentionArgs& args, const void* data, int dim) {
  RequireAligned(data);
  Require(dim * SizeOf(args.dtype) % 16 == 0, "a head must be a multiple of 16 bytes");
  return {const_cast<void*>(data), args.queries, args.heads, dim};
}

HeadArray OfKeys(const DenseAttentionArgs& args, const void* data, int dim) {
  return {OfQueries(args, data, dim).data, args.keys, args.kv_heads, dim};
}

PassArgs OutputPass(const DenseAttentionArgs& args) {
  PassArgs pass = {args.dtype};
  pass.held[0] = OfQueries(args, args.q, args.head_dim);
  pass.walked[0] = OfKeys(args, args.k, args.head_dim);
  pass.walked[1] = OfKeys(args, args.v, args.value_dim);
  pass.sums[0] = pass.out = OfQueries(args, args.out, args.value_dim);
  pass.by_group = Divisor(args.group);
  pass.scale = args.scale, pass.softcap = args.softcap;
  pass.sinks = args.sinks, pass.lse = args.lse;
  return pass;
}

}  // namespace

void Attention(const Device& device, const DenseAttentionArgs& args) {
  PassArgs pass = OutputPass(args);
  Scratch scratch(args);
  pass.sight = Plan(device, args, 1, scratch).of[0];
  if (!OutputOnHopper(device, pass)) RunPortable<Pass::kOutput>(device, pass);
}

void AttentionBackward(const Device& device, const AttentionBackwardArgs& args) {
  Scratch scratch(args);
  PassArgs queries = OutputPass(args);
  queries.held[1] = OfQueries(args, args.out_grad, args.value_dim);
  queries.sums[0] = OfQueries(args, args.q_grad, args.head_dim);
  queries.lse_grad = args.lse_grad;
  queries.statistics = scratch.Take<CellStatistics>(int64_t{args.batches} * args.heads *
                                                    CeilDiv(args.queries, kCell));
  PassArgs keys = queries;
  std::swap(keys.held, keys.walked);
  keys.sums[0] = OfKeys(args, args.k_grad, args.head_dim);
  keys.sums[1] = OfKeys(args, args.v_grad, args.value_dim);

  const Sights sights = Plan(device, args, 2, scratch);
  queries.sight = sights.of[0], keys.sight = sights.of[1];
  if (GradientsOnHopper(device, queries, keys)) return;
  RunPortable<Pass::kQueryGrad>(device, queries);
  RunPortable<Pass::kKeyGrads>(device, keys);
}

}  // namespace jk
