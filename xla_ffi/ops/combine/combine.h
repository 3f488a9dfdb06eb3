// y[token] = the sum over k, in order, of weights[token, k] * rows[token, k], plus any residual.
//
// A row whose id is not that of an expert was never written, and is left out.
#pragma once

#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

struct CombineArgs {
  int64_t tokens, choices, width, experts;
  AnyFloats rows;
  const int32_t* ids;
  AnyFloats weights;  // A backward pass has none. With them, a bad id other than -1 gives NaN.
  AnyFloats residual;
  DType dtype;
  void* y;

  JK_INLINE bool Counts(int64_t row) const { return InRange(ids[row], experts); }
  JK_INLINE float Weight(int64_t row) const { return weights ? weights[row] : 1; }
  JK_INLINE float InPlaceOf(int64_t row) const { return weights && ids[row] != -1 ? NaN() : 0; }
};

void Combine(const Device& device, const CombineArgs& args);

}  // namespace jk
