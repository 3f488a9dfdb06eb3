#include "common/call.h"
#include "ops/dequantize/dequantize.h"

namespace jk {
namespace {

void Run(const Call& call, const QuantizedMatrix& matrix, const int32_t* ids, int64_t first_row,
         int64_t count) {
  const Buffer y = call.Out("y");
  const DType dtype = y.Floats(count * matrix.runs * kRun).dtype;
  const float scale = call.Has("scale") ? call.Float("scale") : 1;
  if (y.size() > 0) Dequantize(call.device, {matrix, ids, first_row, count, y.data, dtype, scale});
}

}  // namespace

JK_HANDLER(dequantize) {
  const QuantizedMatrix matrix = ReadQuantizedMatrix(call);
  int64_t start = 0, stop = matrix.rows;
  if (call.Has("rows")) start = call.IntAt("rows", 0), stop = call.IntAt("rows", 1);
  Require(0 <= start && start <= stop && stop <= matrix.rows, "rows is out of range");
  Run(call, matrix, nullptr, start, stop - start);
}

JK_HANDLER(embedding) {
  const Buffer ids = call.In("ids");
  Run(call, ReadQuantizedMatrix(call), ids.Expect(DType::kInt32, ids.size()).as<const int32_t>(), 0,
      ids.size());
}

}  // namespace jk
