#include "ops/linear/gpu.h"

namespace jk {

void Linear(const Device& device, const LinearArgs& args) {
  Require(args.rows < INT32_MAX / 2 && args.width < INT32_MAX / 2, "the weight is too large");
  gpu::RequireAligned(args.x.data, args.dense.data, args.norm.data);
  if (args.dense) {
    Require(!args.transposed, "no GPU kernel takes a transposed weight");
    Require(args.width % gpu::kChunk == 0, "the weight's rows must be a multiple of 8 long");
    Require(args.rows * args.width / gpu::kChunk <= INT32_MAX, "the weight is too large");
  } else {
    gpu::RequireGpuLayout(args.quantized);
  }
  if (args.dense) return (args.tokens == 1 ? gpu::DenseMatvec : gpu::DenseMatmul)(device, args);
  if (args.int8) return gpu::QuantizedMatvec(device, args);
  Require(!args.norm && !args.activation && !args.residual, "quantised weights fuse only in int8");
  gpu::QuantizedMatmul(device, args);
}

}  // namespace jk
