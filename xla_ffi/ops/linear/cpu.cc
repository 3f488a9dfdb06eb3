#include "ops/linear/cpu.h"

#include "ops/rms_norm/rms_norm.h"
#include "ops/swiglu/swiglu.h"

namespace jk {

void cpu::StoreSums(const LinearArgs& args, int64_t token, int64_t row, const float* sums,
                    int count) {
  VisitFloat(args.y_dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t start = args.order.Row(token) * args.rows + row;
    T* y = static_cast<T*>(args.y) + start;
    ForVectors(count, [&](int64_t i, auto lanes) JK_LAMBDA {
      Floats sum = Load(sums + i, lanes);
      if (args.bias) sum += Load(args.bias, row + i, lanes) * args.bias_share;
      if (args.residual && args.exact) sum = RoundTo<T>(sum);
      if (args.residual) sum += Load(static_cast<const T*>(args.residual) + start + i, lanes);
      Store(y + i, sum, lanes);
    });
  });
}

namespace {

void Multiply(const Device& device, const LinearArgs& args) {
  if (args.dense) return cpu::DenseLinear(device, args);
  if (!args.int8) return cpu::DecodedLinear(device, args);
  if (cpu::SuitsMatvec(args)) return cpu::QuantizedMatvec(device, args);
  cpu::QuantizedMatmul(device, args);
}

}  // namespace

void Linear(const Device& device, const LinearArgs& args) {
  Require((!args.norm || args.normed) && (!args.activation || args.halves), "scratch is missing");
  LinearArgs product = args;
  if (args.norm) {
    const NormShape shape = {args.x.dtype, args.tokens, args.width,
                             args.norm,    args.eps,    args.norm_offset};
    RmsNorm(device, {shape, args.x.data, nullptr, args.normed, nullptr});
    product.x.data = args.normed;
  }
  if (args.activation) product.y = args.halves;
  Multiply(device, product);
  if (!args.activation) return;
  const void* up = static_cast<char*>(args.halves) + args.Outputs() * SizeOf(args.y_dtype);
  Swiglu(device, args.activation,
         {args.y_dtype, args.tokens, args.Outputs(), args.rows, args.halves, up, args.y});
}

}  // namespace jk
