#include "common/call.h"
#include "ops/rms_norm/rms_norm.h"

namespace jk {
namespace {

NormShape ReadShape(const Call& call, const Buffer& x) {
  return {x.dtype,
          x.leading(1),
          x.dim(-1),
          call.OptionalIn("weight").Floats(x.dim(-1)),
          call.Float("eps"),
          call.Float("weight_offset"),
          call.OptionalIn("gate").ExpectLike(x).data};
}

void Forward(const Call& call, const Buffer& residual, const Buffer& total, const Buffer& addend) {
  const Buffer x = call.In("x");
  Require(!call.OptionalIn("gate") || !(residual || addend), "a gate cannot have a residual");
  RmsNorm(call.device,
          {ReadShape(call, x), x.data, residual.ExpectLike(x).data,
           call.Out("y").ExpectLike(x).data, total.ExpectLike(x).data, addend.ExpectLike(x).data});
}

void Backward(const Call& call, const Buffer& x) {
  RmsNormBackwardArgs args{ReadShape(call, x), x.data, call.In("y_grad").ExpectLike(x).data,
                           call.OptionalIn("total_grad").ExpectLike(x).data,
                           call.Out("x_grad").ExpectLike(x).data};
  if (args.gate) args.gate_grad = call.Out("gate_grad").ExpectLike(x).data;
  Require(!args.gate || !args.total_grad, "a gate cannot have a residual");
  if (const Buffer weight_grad = call.OptionalOut("weight_grad")) {
    const Buffer partials = call.Out("partials");
    args.partial_rows = partials.dim(0);
    Require(args.partial_rows > 0, "partials is empty");
    args.partials = partials.Expect(DType::kFloat32, args.partial_rows * args.width).as<float>();
    args.weight_grad = weight_grad.Expect(DType::kFloat32, args.width).as<float>();
  }
  RmsNormBackward(call.device, args);
}

}  // namespace

JK_HANDLER(rms_norm) { Forward(call, {}, {}, call.OptionalIn("residual")); }
JK_HANDLER(add_rms_norm) { Forward(call, call.In("residual"), call.Out("total"), {}); }
JK_HANDLER(rms_norm_backward) { Backward(call, call.In("x")); }
JK_HANDLER(add_rms_norm_backward) { Backward(call, call.In("total")); }

JK_CONSTANT(rms_norm_warp_columns, kNormWarpColumns);

}  // namespace jk
