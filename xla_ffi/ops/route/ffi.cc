#include "common/call.h"
#include "ops/route/route.h"

namespace jk {
namespace {

RouteArgs Read(const Call& call, const Buffer& ids) {
  const Buffer logits = call.In("logits");
  const int64_t experts = logits.dim(-1), top_k = call.Int("top_k");
  const int64_t groups = call.Int("num_groups"), top_groups = call.Int("top_groups");
  Require(experts <= kMaxRoutedExperts, "there are too many experts");
  Require(0 < top_groups && top_groups <= groups && groups <= experts && experts % groups == 0,
          "the groups do not fit the experts");
  Require(0 < top_k && top_k <= experts / groups * top_groups, "top_k is out of range");
  RouteArgs args{logits.leading(1), int(experts), int(top_k), int(groups), int(top_groups)};
  args.sigmoid = call.Text("score") == "sigmoid", args.renormalize = call.Flag("renormalize");
  args.scale = call.Float("scale");
  args.logits = logits.Floats(logits.size());
  args.ids = ids.Expect(DType::kInt32, args.tokens * top_k).as<int32_t>();
  return args;
}

}  // namespace

JK_HANDLER(route) {
  RouteArgs args = Read(call, call.Out("ids"));
  args.choice_bias = call.OptionalIn("choice_bias").Floats(args.experts);
  args.weights = call.Out("weights").Expect(DType::kFloat32, args.tokens * args.top_k).as<float>();
  Route(call.device, args);
}

JK_HANDLER(route_backward) {
  RouteArgs args = Read(call, call.In("ids"));
  args.weights_grad =
      call.In("weights_grad").Expect(DType::kFloat32, args.tokens * args.top_k).as<float>();
  args.logits_grad = call.Out("logits_grad").ExpectLike(call.In("logits")).data;
  Route(call.device, args);
}

}  // namespace jk
