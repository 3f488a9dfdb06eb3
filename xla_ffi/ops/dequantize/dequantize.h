// Rows of a quantised matrix as floats: a range of them, or those that ids name.
#pragma once

#include "common/block_formats.h"
#include "common/device.h"

namespace jk {

struct DequantizeArgs {
  QuantizedMatrix matrix;
  const int32_t* ids;  // Null for rows first_row, first_row + 1, ...
  int64_t first_row, count;
  void* y;  // [count, width]; a row that the matrix lacks is NaN
  DType dtype;
  float scale;  // of every value

  JK_INLINE int64_t Row(int64_t i) const { return ids ? ids[i] : first_row + i; }
};

void Dequantize(const Device& device, const DequantizeArgs& args);

}  // namespace jk
