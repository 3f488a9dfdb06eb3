#include "common/call.h"
#include "ops/dequantize/dequantize.h"

namespace jk {
namespace {

void Run(const Call& call, const int32_t* ids, int64_t first_row, int64_t count) {
  const QuantizedMatrix matrix = ReadQuantizedMatrix(call);
  const Buffer y = call.Out("y");
  const DType dtype = y.Floats(count * matrix.runs * kRun).dtype;
  if (y.size() > 0) Dequantize(call.device, {matrix, ids, first_row, count, y.data, dtype});
}

}  // namespace

JK_HANDLER(dequantize) {
  Run(call, nullptr, call.Has("rows") ? call.IntAt("rows", 0) : 0, call.Out("y").leading(1));
}

JK_HANDLER(embedding) {
  const Buffer ids = call.In("ids");
  Run(call, ids.Expect(DType::kInt32, ids.size()).as<const int32_t>(), 0, ids.size());
}

}  // namespace jk
