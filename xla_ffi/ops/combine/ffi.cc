#include "common/call.h"
#include "ops/combine/combine.h"

namespace jk {

JK_HANDLER(combine) {
  const Buffer rows = call.In("rows"), y = call.Out("y");
  CombineArgs args{rows.leading(2), rows.dim(-2), rows.dim(-1), call.Int("experts")};
  Require(0 < args.width && args.width < INT32_MAX / 2, "the rows are empty, or too long");
  args.rows = rows.Floats(rows.size());
  args.ids = call.In("ids").Expect(DType::kInt32, rows.leading(1)).as<int32_t>();
  args.weights = call.OptionalIn("weights").Floats(rows.leading(1));
  args.residual = call.OptionalIn("residual").Floats(args.tokens * args.width);
  args.dtype = y.Floats(args.tokens * args.width).dtype, args.y = y.data;
  Combine(call.device, args);
}

}  // namespace jk
