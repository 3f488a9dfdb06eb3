#include "common/call.h"
#include "ops/dsv4_cache/dsv4_cache.h"

namespace jk {
namespace {

Dsv4Rows ReadRows(const Call& call, const Buffer& cache, const Buffer& rows) {
  const Buffer slots = call.In("slots");
  const int64_t tokens = slots.size();
  return {ReadDsv4Pages(cache), slots.Expect(DType::kInt32, tokens).as<const int32_t>(), tokens,
          rows.dtype, rows.Expect(rows.dtype, tokens * Dsv4Pages::kWidth).data};
}

}  // namespace

JK_HANDLER(dsv4_k_norm_rope_store) {
  const Dsv4Rows rows = ReadRows(call, call.InOut("cache"), call.In("kv"));
  const Rotation rotation = ReadRotation(call, rows.tokens, Dsv4Pages::kWidth);
  Require(rotation.pairing == Pairing::kAdjacent && rotation.offset == Dsv4Pages::kQuantized,
          "the rotation must be of the last 64 elements, in adjacent pairs");
  const AnyFloats weight = call.OptionalIn("weight").Floats(Dsv4Pages::kWidth);
  Dsv4NormRopeStore(call.device, {rows, weight, rotation, call.Float("eps")});
}

JK_HANDLER(dsv4_read_cache) {
  Dsv4ReadCache(call.device, ReadRows(call, call.In("cache"), call.Out("rows")));
}

}  // namespace jk
