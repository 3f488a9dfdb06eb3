#include "common/call.h"
#include "ops/causal_conv1d/causal_conv1d.h"

namespace jk {
namespace {

ConvShape ReadShape(const Call& call, const Sequences& sequences) {
  const Buffer x = call.In("x"), weight = call.In("weight");
  const int64_t channels = x.dim(-1), taps = weight.dim(-1);
  Require(channels < 1 << 30 && InRange(taps - 1, kMaxConvTaps), "too many channels or taps");
  return {sequences,
          x.Expect(x.dtype, sequences.AllTokens() * channels).dtype,
          int32_t(channels),
          int32_t(taps),
          weight.Floats(channels * taps),
          call.OptionalIn("bias").Floats(channels),
          call.Flag("has_silu"),
          x.data};
}

ConvShape ReadDense(const Call& call) {
  return ReadShape(call, ReadRows(call, call.In("x").leading(2), call.In("x").dim(-2)));
}

}  // namespace

JK_HANDLER(causal_conv1d) {
  CausalConv(call.device, {ReadDense(call), call.Out("y").ExpectLike(call.In("x")).data});
}

JK_HANDLER(causal_conv1d_step) {
  const Buffer x = call.In("x"), states = call.InOut("states");
  const ConvShape shape = ReadShape(call, ReadRagged(call, x.leading(1), states.dim(0)));
  states.Expect(x.dtype, states.dim(0) * (shape.taps - 1) * shape.channels);
  CausalConv(call.device, {shape, call.Out("y").ExpectLike(x).data, states.data});
}

JK_HANDLER(causal_conv1d_backward) {
  const Buffer x = call.In("x"), partials = call.OptionalOut("partials");
  ConvBackwardArgs args{ReadDense(call), call.In("y_grad").ExpectLike(x).data,
                        call.Out("x_grad").ExpectLike(x).data};
  const int64_t channels = args.channels;
  args.weight_grad =
      call.Out("weight_grad").Expect(DType::kFloat32, channels * args.taps).as<float>();
  args.bias_grad = call.OptionalOut("bias_grad").Expect(DType::kFloat32, channels).as<float>();
  args.partial_rows = partials ? partials.dim(0) : 0;
  args.partials =
      partials.Expect(DType::kFloat32, args.partial_rows * channels * (args.taps + 1)).as<float>();
  CausalConvBackward(call.device, args);
}

JK_CONSTANT(conv_gradient_tokens, kConvGradientTokens);

}  // namespace jk
