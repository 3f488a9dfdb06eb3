#include "ops/linear/cpu.h"

namespace jk {

void cpu::StoreSums(const LinearArgs& args, int64_t token, int64_t row, const float* sums,
                    int count) {
  VisitFloat(args.y_dtype, [&](auto type) {
    auto* y = static_cast<decltype(type)*>(args.y) + token * args.rows + row;
    ForVectors(count, [&](int64_t i, auto lanes) JK_LAMBDA {
      Floats sum = Load(sums + i, lanes);
      if (args.bias) sum += Load(args.bias, row + i, lanes) * args.bias_share;
      Store(y + i, sum, lanes);
    });
  });
}

void Linear(const Device& device, const LinearArgs& args) {
  Require(!args.gated, "the CPU has no fused SwiGLU");
  if (args.dense) return cpu::DenseLinear(device, args);
  if (args.tokens <= cpu::kMaxMatvecTokens) return cpu::QuantizedMatvec(device, args);
  cpu::QuantizedMatmul(device, args);
}

}  // namespace jk
