#include "ops/linear/gpu.h"

namespace jk {

void Linear(const Device& device, const LinearArgs& args) {
  Require(args.rows < INT32_MAX / 2 && args.width < INT32_MAX / 2, "the weight is too large");
  Require(gpu::Aligned(args.x.data), "x is misaligned");
  if (!args.dense) gpu::RequireGpuLayout(args.quantized);
  if (args.tokens == 1) return gpu::Matvec(device, args);
  Require(!args.dense && !args.gated, "dense weights and SwiGLU take one token on a GPU");
  LinearArgs one = args;
  for (int64_t token = 0; token < args.tokens; ++token) {
    one.x.data = static_cast<const char*>(args.x.data) + token * args.width * SizeOf(args.x.dtype);
    one.y = static_cast<char*>(args.y) + token * args.rows * SizeOf(args.y_dtype);
    gpu::Matvec(device, one);
  }
}

}  // namespace jk
