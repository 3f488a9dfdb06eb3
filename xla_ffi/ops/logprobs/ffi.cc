#include "common/call.h"
#include "ops/logprobs/logprobs.h"

namespace jk {
namespace {

void Handle(const Call& call, const Buffer& logits_grad) {
  const Buffer logits = call.In("logits");
  LogprobsArgs args{logits.leading(1), logits.dim(-1)};
  Require(0 < args.width && args.width <= INT32_MAX / 2, "logits has too few or too many columns");
  const auto each_row = [&](const Buffer& b) {
    return b.Expect(DType::kFloat32, args.rows).as<float>();
  };
  args.logits = logits.Expect(DType::kFloat32, logits.size()).as<float>();
  args.targets = call.In("targets").Expect(DType::kInt32, args.rows).as<int32_t>();
  args.temperature = each_row(call.OptionalIn("temperature"));
  args.softcap = call.Has("softcap") ? call.Float("softcap") : 0;
  args.logprob = each_row(call.OptionalOut("logprob"));
  args.lse = each_row(call.OptionalOut("lse"));
  args.entropy = each_row(call.OptionalOut("entropy"));
  if (logits_grad) {
    args.logprob_grad = each_row(call.OptionalIn("logprob_grad"));
    args.lse_grad = each_row(call.OptionalIn("lse_grad"));
    args.entropy_grad = each_row(call.OptionalIn("entropy_grad"));
    args.z_loss = call.Has("z_loss") ? call.Float("z_loss") : 0;
    args.temperature_grad = each_row(call.OptionalOut("temperature_grad"));
    args.logits_grad = logits_grad.data, args.grad_dtype = logits_grad.Floats(logits.size()).dtype;
  }
  if (args.rows > 0) Logprobs(call.device, args);
}

}  // namespace

JK_HANDLER(logprobs) { Handle(call, {}); }
JK_HANDLER(logprobs_backward) { Handle(call, call.Out("logits_grad")); }

}  // namespace jk
