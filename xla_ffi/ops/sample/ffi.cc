#include "common/call.h"
#include "ops/sample/workspace.h"

namespace jk {

JK_CONSTANT(sample_workspace_bytes, sizeof(selection::Workspace));
JK_CONSTANT(sample_listed_bytes, sizeof(selection::Listed));

JK_HANDLER(sample) {
  const Buffer logits = call.In("logits");
  SampleArgs args{logits.Floats(logits.size()), logits.leading(1), logits.dim(-1)};
  Require(args.width > 0 && args.width <= INT32_MAX, "logits has too few or too many columns");
  const auto option = [&](const char* name, DType dtype) {
    return call.OptionalIn(name).Expect(dtype, args.rows);
  };
  args.bits = call.In("bits").Expect(DType::kUint32, args.rows).as<const uint32_t>();
  args.top_k = option("top_k", DType::kInt32).as<const int32_t>();
  args.temperature = option("temperature", DType::kFloat32).as<const float>();
  args.top_p = option("top_p", DType::kFloat32).as<const float>();
  args.min_p = option("min_p", DType::kFloat32).as<const float>();
  args.ids = call.Out("ids").Expect(DType::kInt32, args.rows).as<int32_t>();
  if (const Buffer scratch = call.OptionalOut("scratch")) {
    args.scratch_bytes = scratch.dim(-1);
    args.scratch = scratch.Expect(DType::kUint8, args.rows * args.scratch_bytes).data;
  }
  Sample(call.device, args);
}

}  // namespace jk
