// What the GPU kernels of `linear` share.
#pragma once

#include "gpu/blocks.h"
#include "gpu/index.h"
#include "ops/linear/linear.h"

namespace jk::gpu {

void Matvec(const Device& device, const LinearArgs& args);
void QuantizedMatmul(const Device& device, const LinearArgs& args);

JK_DEVICE float WithBias(const LinearArgs& args, int64_t row, float sum) {
  return args.bias ? sum + args.bias[row] * args.bias_share : sum;
}

// The bits of a 16-bit result.
JK_DEVICE uint16_t Narrow(DType dtype, float value) {
  return dtype == DType::kBFloat16 ? PackPair<BFloat16>(value, 0) : PackPair<Float16>(value, 0);
}

JK_DEVICE void StoreResult(const LinearArgs& args, int64_t index, float value) {
  if (args.y_dtype == DType::kFloat32) {
    static_cast<float*>(args.y)[index] = value;
  } else {
    static_cast<uint16_t*>(args.y)[index] = Narrow(args.y_dtype, value);
  }
}

}  // namespace jk::gpu
