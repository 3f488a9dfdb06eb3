// rms_norm and add_rms_norm over the rows of a matrix, and their backward pass.
#pragma once

#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

// A GPU's warp holds at most this many columns, so its short rows need that many partial sums.
inline constexpr int kNormWarpColumns = 1024;

struct NormShape {
  DType dtype;
  int64_t rows, width;
  AnyFloats weight;  // may be absent
  float eps, weight_offset;
  const void* gate;  // If present, y is multiplied by its SiLU. Never with a residual or an addend.
};

struct RmsNormArgs : NormShape {
  const void* x;
  const void* residual;  // If present, total = x + residual takes the place of x.
  void* y;
  void* total;
  const void* addend;  // If present, it is added to y. Never with `residual`.
};

// With r = 1 / rms(x), n = x r and g = y_grad (weight + offset):
//   x_grad = r (g - n mean(g n)) + total_grad,   weight_grad = the sum over rows of y_grad n.
struct RmsNormBackwardArgs : NormShape {
  const void* x;
  const void* y_grad;
  const void* total_grad;  // may be null
  void* x_grad;
  void* gate_grad;     // with a gate
  float* weight_grad;  // may be null
  float* partials;     // scratch for weight_grad: [partial_rows, width]
  int64_t partial_rows;
};

void RmsNorm(const Device& device, const RmsNormArgs& args);
void RmsNormBackward(const Device& device, const RmsNormBackwardArgs& args);

}  // namespace jk
