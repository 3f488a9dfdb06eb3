#include "ops/linear/gpu.h"

#include "gemm/args.h"

namespace jk {
namespace {

ProductArgs AsProduct(const LinearArgs& args) {
  ProductArgs product{};
  product.groups = {1, int32_t(args.tokens)};
  product.inputs = args.width, product.outputs = args.rows;
  product.x = args.x, product.dense = args.dense, product.quantized = args.quantized;
  product.bias = args.bias, product.bias_share = args.bias_share;
  product.dtype = args.y_dtype, (args.activation ? product.hidden : product.y) = args.y;
  product.activation = args.activation, product.half = args.activation ? args.Outputs() : 0;
  product.norm = {args.norm, args.eps, args.norm_offset}, product.residual = args.residual;
  product.transposed = args.transposed, product.exact = args.exact;
  return product;
}

}  // namespace

void Linear(const Device& device, const LinearArgs& args) {
  Require(Max(Max(args.rows, args.width), args.tokens) < INT32_MAX / 2, "a factor is too large");
  Require(!args.transposed || (args.exact && !args.activation),
          "only a plain exact product takes a transposed weight");
  gpu::RequireAligned(args.x.data, args.dense.data, args.norm.data);
  if (args.int8) return gpu::RequireGpuLayout(args.quantized), gpu::QuantizedMatvec(device, args);
  if (args.exact || !args.dense || args.tokens > kGpuMatmulTokens)
    return Product(device, AsProduct(args));
  Require(args.width % gpu::kChunk == 0, "the weight's rows must be a multiple of 8 long");
  Require(args.rows * args.width / gpu::kChunk <= INT32_MAX, "the weight is too large");
  (args.tokens == 1 ? gpu::DenseMatvec : gpu::DenseMatmul)(device, args);
}

}  // namespace jk
