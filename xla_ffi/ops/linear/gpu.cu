#include "ops/linear/gpu.h"

namespace jk {

void Linear(const Device& device, const LinearArgs& args) {
  Require(args.rows < INT32_MAX / 2 && args.width < INT32_MAX / 2, "the weight is too large");
  Require(gpu::Aligned(args.x.data), "x is misaligned");
  if (!args.dense) gpu::RequireGpuLayout(args.quantized);
  if (args.tokens == 1) return gpu::Matvec(device, args);
  Require(!args.dense && !args.gated, "dense weights and SwiGLU take one token on a GPU");
  gpu::QuantizedMatmul(device, args);
}

}  // namespace jk
