#include "common/call.h"
#include "ops/logprobs/logprobs.h"

namespace jk {
namespace {

LogprobsArgs Read(const Call& call, int64_t rows, int64_t width, const Buffer& logits_grad) {
  LogprobsArgs args{rows, width};
  Require(0 < width && width <= INT32_MAX / 2, "there are too few or too many logits in a row");
  const auto each_row = [&](const Buffer& b) {
    return b.Expect(DType::kFloat32, rows).as<float>();
  };
  args.targets = call.In("targets").Expect(DType::kInt32, rows).as<int32_t>();
  args.temperature = each_row(call.OptionalIn("temperature"));
  args.softcap = call.Has("softcap") ? call.Float("softcap") : 0;
  args.logprob = each_row(call.OptionalOut("logprob"));
  args.lse = each_row(call.OptionalOut("lse"));
  args.entropy = each_row(call.OptionalOut("entropy"));
  const int64_t floats = rows * (CeilDiv(width, kHeadPartColumns) * 4 + 2) + 1;
  args.scratch = call.OptionalOut("scratch").Expect(DType::kFloat32, floats).as<float>();
  if (!logits_grad) return args;
  args.logprob_grad = each_row(call.OptionalIn("logprob_grad"));
  args.lse_grad = each_row(call.OptionalIn("lse_grad"));
  args.entropy_grad = each_row(call.OptionalIn("entropy_grad"));
  args.z_loss = call.Has("z_loss") ? call.Float("z_loss") : 0;
  args.temperature_grad = each_row(call.OptionalOut("temperature_grad"));
  args.logits_grad = logits_grad.data, args.grad_dtype = logits_grad.Floats(rows * width).dtype;
  return args;
}

void Handle(const Call& call, const Buffer& logits_grad) {
  const Buffer logits = call.In("logits");
  LogprobsArgs args = Read(call, logits.leading(1), logits.dim(-1), logits_grad);
  args.logits = logits.Expect(DType::kFloat32, logits.size()).as<float>();
  if (args.rows > 0) Logprobs(call.device, args);
}

}  // namespace

JK_HANDLER(logprobs) { Handle(call, {}); }
JK_HANDLER(logprobs_backward) { Handle(call, call.Out("logits_grad")); }

JK_HANDLER(head_logprobs) {
  const Buffer x = call.In("x"), weight = call.In("weight");
  const bool transposed = call.Flag("transposed");
  const int64_t rows = x.leading(1), width = weight.dim(transposed), inputs = x.dim(-1);
  Require(0 < Min(rows, inputs) && Max(rows, inputs) < INT32_MAX / 2, "x is empty, or too large");
  const Buffer logits_grad = call.OptionalOut("logits_grad").Expect(DType::kBFloat16, rows * width);
  HeadArgs args{Read(call, rows, width, logits_grad), int32_t(inputs)};
  args.x = x.Expect(DType::kBFloat16, x.size()).Floats(x.size()), args.transposed = transposed;
  args.weight = weight.Expect(DType::kBFloat16, width * inputs).Floats(weight.size());
  if (logits_grad) {
    args.guesses = call.In("guesses").Expect(DType::kFloat32, rows).as<float>();
    args.factors = call.Out("factors").Expect(DType::kFloat32, rows).as<float>();
  }
  HeadLogprobs(call.device, args);
}

JK_CONSTANT(head_part_columns, kHeadPartColumns);

}  // namespace jk
