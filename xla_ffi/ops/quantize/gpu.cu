#include "gpu/index.h"
#include "gpu/vector.h"
#include "ops/quantize/quantize.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kThreads = 128;

// A thread takes a block.
template <bool kFourBits>
__global__ void __launch_bounds__(kThreads) QuantizeKernel(const QuantizeArgs args) {
  constexpr int kBytes = kFourBits ? kRun / 2 : kRun;
  const int64_t block = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (block >= args.blocks) return;
  const Floats<kRun> values = Load<kRun>(args.values, block * kRun);
  float extreme = values[0], poison = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (fabsf(values[i]) > fabsf(extreme)) extreme = values[i];
    poison += values[i] * 0.0f;
  }
  const float scale = BlockScale(extreme, kFourBits), inverse = InverseScale(scale);
  Packed<uint8_t, kBytes> codes = {};
  if (poison == 0) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      // A step between each product and its sum keeps the compiler from fusing their roundings.
      const float level = values[i] * inverse;
      const int code = kFourBits ? fminf(level, 7.0f) + 8.5f : roundf(level);
      codes.words[i % kBytes / 4] |= (code & 0xffu) << (i % 4 * 8 + i / kBytes * 4);
    }
  }
  StorePacked(args.codes + block * kBytes, codes);
  args.scales[block] = FromFloat<Float16>(poison == 0 ? scale : NaN());
}

}  // namespace

void Quantize(const Device& device, const QuantizeArgs& args) {
  Require(Aligned(args.values.data, args.codes), "the weight is misaligned");
  Launch(args.four_bits ? QuantizeKernel<true> : QuantizeKernel<false>,
         {Blocks(args.blocks, kThreads), kThreads}, device, args);
}

}  // namespace jk
