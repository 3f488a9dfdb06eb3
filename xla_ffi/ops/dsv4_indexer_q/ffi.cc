#include "common/call.h"
#include "ops/dsv4_indexer_q/dsv4_indexer_q.h"

namespace jk {

JK_HANDLER(dsv4_indexer_q) {
  const Buffer q = call.In("q");
  const int64_t tokens = q.leading(2), heads = q.dim(-2), rows = tokens * heads;
  const Rotation rotation = ReadRotation(call, tokens, IndexerArgs::kWidth);
  Require(rotation.pairing == Pairing::kAdjacent &&
              rotation.offset + rotation.size == IndexerArgs::kWidth,
          "the rotation must be of the last elements, in adjacent pairs");
  Dsv4IndexerQ(call.device,
               {q.dtype, tokens, heads, q.Expect(q.dtype, rows * IndexerArgs::kWidth).data,
                call.In("weights").Floats(rows), rotation, call.Float("weight_scale"),
                call.Out("q_fp8").Expect(DType::kFp8, q.size()).as<Fp8>(),
                call.Out("weights_out").Expect(DType::kFloat32, rows).as<float>()});
}

}  // namespace jk
