#include <algorithm>
#include <cfloat>
#include <cmath>

#include "common/call.h"
#include "ops/softmax/softmax.h"

namespace jk {
namespace {

constexpr int kSoftmaxSumsFloats = sizeof(SoftmaxSums) / sizeof(float);

void Handle(const Call& call, const Buffer& y_grad, const Buffer& out) {
  const Buffer x = call.In("x");
  SoftmaxArgs args{x.dtype, x.leading(1), x.dim(-1), call.Float("scale")};
  Require(args.width <= INT32_MAX, "x has too many columns");
  args.sign = (args.scale > 0) - (args.scale < 0);
  args.rate = std::clamp(std::abs(args.scale), FLT_MIN, FLT_MAX / 2);
  args.x = x.Floats(x.size()).data;
  args.y_grad = y_grad.ExpectLike(x).data;
  args.visible = call.OptionalIn("visible").Expect(DType::kInt32, args.rows).as<const int32_t>();
  args.out = out.ExpectLike(x).data;
  if (args.pieces() > 1) {
    const int64_t floats = args.rows * args.pieces() * kSoftmaxSumsFloats;
    args.partials = call.Out("partials").Expect(DType::kFloat32, floats).as<SoftmaxSums>();
  }
  if (x.size() > 0) Softmax(call.device, args);
}

}  // namespace

JK_HANDLER(softmax) { Handle(call, {}, call.Out("y")); }
JK_HANDLER(softmax_backward) { Handle(call, call.In("y_grad"), call.Out("x_grad")); }

JK_CONSTANT(softmax_piece, kSoftmaxPiece);
JK_CONSTANT(softmax_sums_floats, kSoftmaxSumsFloats);

}  // namespace jk
