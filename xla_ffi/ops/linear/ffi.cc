#include "common/call.h"
#include "ops/linear/linear.h"

namespace jk {
namespace {

void Run(const Call& call) {
  const Activation activation = call.Has("activation") ? ReadActivation(call) : Activation{};
  const Buffer x = call.In("x"), dense = call.OptionalIn("weight"), y = call.Out("y");
  LinearArgs args{x.leading(1), y.dim(-1) * (activation ? 2 : 1), x.dim(-1)};
  Require(y.size() > 0 && args.width > 0, "x and y must not be empty");
  args.x = x.Floats(x.size());
  if (dense) {
    args.dense = dense.Floats(args.rows * args.width);
    args.transposed = call.Has("transposed") && call.Flag("transposed");
  } else {
    args.quantized = ReadQuantizedMatrix(call);
    Require(args.quantized.rows == args.rows && args.quantized.runs * kRun == args.width,
            "the weight does not match x and y");
    args.int8 = call.Flag("int8");
  }
  args.exact = call.Has("exact") && call.Flag("exact");
  args.bias = call.OptionalIn("bias").Floats(args.rows);
  if (args.bias) args.bias_share = static_cast<double>(args.width) / call.Int("width");
  args.activation = activation;
  args.y = y.data, args.y_dtype = y.Floats(args.tokens * y.dim(-1)).dtype;
  args.norm = call.OptionalIn("norm").Floats(args.width);
  if (args.norm) args.eps = call.Float("eps"), args.norm_offset = call.Float("norm_offset");
  args.residual = call.OptionalIn("residual").ExpectLike(y).data;
  Require(!(activation && args.residual), "an activation takes no residual");
  args.normed = call.OptionalOut("normed").ExpectLike(x).data;
  args.halves = call.OptionalOut("halves").Expect(y.dtype, args.tokens * args.rows).data;
  const Buffer scratch = call.OptionalOut("scratch");
  args.scratch = scratch.Expect(DType::kUint8, scratch.size()).data;
  args.scratch_bytes = scratch.size();
  Linear(call.device, args);
}

}  // namespace

JK_HANDLER(linear) { Run(call); }
JK_HANDLER(linear_fused) { Run(call); }

JK_CONSTANT(linear_run, kRun);
JK_CONSTANT(linear_cpu_tile_tokens, kCpuTileTokens);
JK_CONSTANT(linear_cpu_int8_run_bytes, kCpuInt8RunBytes);
JK_CONSTANT(linear_gpu_matvec_columns, kGpuMatvecColumns);
JK_CONSTANT(linear_gpu_matmul_columns, kGpuMatmulColumns);
JK_CONSTANT(linear_gpu_matmul_tokens, kGpuMatmulTokens);
JK_CONSTANT(linear_scratch_alignment, kScratchAlignment);

}  // namespace jk
