#include "common/call.h"
#include "ops/argmax/argmax.h"

namespace jk {

constexpr int kRankWords = sizeof(Rank) / sizeof(uint32_t);
JK_CONSTANT(argmax_rank_words, kRankWords);
JK_CONSTANT(argmax_max_pieces, kArgmaxMaxPieces);

JK_HANDLER(argmax) {
  const Buffer x = call.In("x"), partials = call.OptionalOut("partials");
  ArgmaxArgs args{x.Floats(x.size()), x.leading(1), x.dim(-1)};
  Require(args.width > 0 && args.width <= INT32_MAX, "x has too few or too many columns");
  args.ids = call.Out("ids").Expect(DType::kInt32, args.rows).as<int32_t>();
  args.pieces = partials ? Max<int64_t>(partials.dim(1), 1) : 1;
  args.partials = partials.Expect(DType::kUint32, args.rows * args.pieces * kRankWords).as<Rank>();
  Argmax(call.device, args);
}

}  // namespace jk
