#include "common/call.h"
#include "ops/gated_delta_rule/gated_delta_rule.h"

namespace jk {
namespace {

DeltaArgs Start(const Call& call, const Sequences& sequences, DType dtype, int64_t key_heads,
                int64_t value_heads, int64_t key_dim, int64_t value_dim) {
  Require(IsFloat(dtype), "expected float32, bfloat16 or float16");
  Require(key_heads > 0 && InRange(value_heads - 1, 1 << 15) && value_heads % key_heads == 0,
          "the value heads must be a multiple of the key heads");
  Require(InRange(key_dim - 1, kMaxDeltaKeyDim) && InRange(value_dim - 1, 1 << 20),
          "a head's size is out of range");
  DeltaArgs args{sequences,    dtype,          int(key_heads),      int(value_heads),
                 int(key_dim), int(value_dim), call.Float("scale"), call.Flag("normalize_qk")};
  const Buffer matrices = call.OptionalOut("matrices");
  args.matrix_bytes = matrices.size(),
  args.matrices = matrices.Expect(DType::kUint8, matrices.size()).data;
  return args;
}

DeltaArgs ReadSeparate(const Call& call, const Sequences& sequences) {
  const Buffer q = call.In("q"), v = call.In("v");
  DeltaArgs args = Start(call, sequences, q.dtype, q.dim(-2), v.dim(-2), q.dim(-1), v.dim(-1));
  const int64_t tokens = sequences.AllTokens();
  args.key_stride = q.dim(-2) * q.dim(-1), args.value_stride = v.dim(-2) * v.dim(-1);
  args.q = q.Expect(q.dtype, tokens * args.key_stride).data;
  args.k = call.In("k").ExpectLike(q).data;
  args.v = v.Expect(q.dtype, tokens * args.value_stride).data;
  args.g = call.In("g").Floats(tokens * args.value_heads);
  args.beta = call.In("beta").Floats(tokens * args.value_heads);
  return args;
}

float* States(const DeltaArgs& args, const Buffer& buffer) {
  const int64_t count = args.sequences.is_ragged ? args.sequences.pool : args.sequences.count;
  return buffer.Expect(DType::kFloat32, count * args.value_heads * args.key_dim * args.value_dim)
      .as<float>();
}

DeltaArgs ReadDense(const Call& call) {
  const Buffer q = call.In("q");
  DeltaArgs args = ReadSeparate(call, ReadRows(call, q.leading(3), q.dim(-3)));
  args.initial = States(args, call.OptionalIn("initial_state"));
  return args;
}

void Run(const Call& call, DeltaArgs args) {
  args.out = call.Out("out").Expect(args.dtype, args.OutAt(args.sequences.AllTokens(), 0)).data;
  if (args.sequences.is_ragged) args.initial = args.final = States(args, call.InOut("states"));
  DeltaRule(call.device, args);
}

}  // namespace

JK_HANDLER(gated_delta_rule) {
  DeltaArgs args = ReadDense(call);
  args.final = States(args, call.OptionalOut("state"));
  Run(call, args);
}

JK_HANDLER(gated_delta_rule_step) {
  Run(call,
      ReadSeparate(call, ReadRagged(call, call.In("q").leading(2), call.In("states").dim(0))));
}

JK_HANDLER(gated_delta_net_step) {
  const Buffer qkv = call.In("qkv"), states = call.In("states");
  const int64_t tokens = qkv.leading(1), heads = states.dim(1), key_dim = states.dim(2);
  const int64_t keys = (qkv.dim(-1) - heads * states.dim(3)) / 2;
  Require(key_dim > 0 && keys % key_dim == 0 && 2 * keys + heads * states.dim(3) == qkv.dim(-1),
          "qkv does not fit the states");
  DeltaArgs args = Start(call, ReadRagged(call, tokens, states.dim(0)), qkv.dtype, keys / key_dim,
                         heads, key_dim, states.dim(3));
  const int64_t key_bytes = tokens ? keys * SizeOf(qkv.dtype) : 0;
  args.q = qkv.data, args.k = qkv.as<char>() + key_bytes, args.v = qkv.as<char>() + 2 * key_bytes;
  args.key_stride = args.value_stride = qkv.dim(-1);
  args.beta = call.In("gates").Floats(2 * tokens * heads);
  args.log_rates = call.In("log_rates").Floats(heads);
  args.rate_biases = call.In("rate_biases").Floats(heads);
  Run(call, args);
}

JK_HANDLER(gated_delta_rule_backward) {
  const Buffer q = call.In("q"), v = call.In("v"), scratch = call.Out("scratch");
  DeltaBackwardArgs args{ReadDense(call), call.In("out_grad").ExpectLike(v).data};
  args.final_grad = States(args, call.OptionalIn("state_grad"));
  args.initial_grad = States(args, call.OptionalOut("initial_state_grad"));
  args.q_grad = call.Out("q_grad").ExpectLike(q).data;
  args.k_grad = call.Out("k_grad").ExpectLike(q).data;
  args.v_grad = call.Out("v_grad").ExpectLike(v).data;
  args.g_grad = call.Out("g_grad").Expect(DType::kFloat32, v.leading(1)).as<float>();
  args.beta_grad = call.Out("beta_grad").Expect(DType::kFloat32, v.leading(1)).as<float>();
  args.scratch = scratch.Expect(DType::kFloat32, scratch.size()).data;
  args.scratch_bytes = scratch.size() * sizeof(float);
  DeltaRuleBackward(call.device, args);
}

JK_CONSTANT(delta_cpu_task_bytes, kDeltaCpuTaskBytes);
JK_CONSTANT(delta_chunk, kDeltaChunk);
JK_CONSTANT(delta_gpu_columns, kDeltaGpuColumns);
JK_CONSTANT(delta_cpu_columns, kDeltaCpuColumns);

}  // namespace jk
