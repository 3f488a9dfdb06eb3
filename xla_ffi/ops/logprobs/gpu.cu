// The gradient. A row of a block's threads takes a row of logits: once for its sums, and again.
#include "gpu/reduce.h"
#include "gpu/strip.h"
#include "ops/logprobs/gpu.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kMaxThreads = 1024;

__global__ void __launch_bounds__(kMaxThreads)
    LogprobsKernel(const LogprobsArgs args, const Rows logits, const Rows logits_grad) {
  const int64_t own = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, row = Min(own, args.rows - 1);
  const int width = args.width, step = blockDim.x * Strip::kSize;
  const float rate = args.Rate(row), cap = args.softcap;
  const auto capped_strip = [&](int begin) {
    Strip c(begin, blockDim.x);
    c.Load(logits, row, width);
#pragma unroll
    for (int i = 0; cap && i < Strip::kSize; ++i) c[i] = Capped(c[i], cap);
    c.FillFrom(width, -Infinity());
    return c;
  };

  Moments m{-Infinity(), 0, 0, 0};
#pragma unroll 1
  for (int begin = 0; begin < width; begin += step) {
    Strip c = capped_strip(begin);
    float max = m.max;
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) max = fmaxf(max, c[i]);
    m = Rebased(m, max, rate);
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) {
      const float d = Exponent(c[i], max, rate), e = Exponential(d);
      m.total += e, m.first += e * d, m.second += e * d * d;
    }
  }
  m = Rebased(m, RowReduce(m.max, Maximum{}), rate);
  m = {m.max, RowReduce(m.total, Plus{}), RowReduce(m.first, Plus{}), RowReduce(m.second, Plus{})};
  if (own != row) return;

  const int32_t target = args.targets[row];
  const float capped = InRange(target, width) ? Capped(args.logits[row * width + target], cap) : 0;
  const RowGradient gradient = args.Finish(row, m, capped, threadIdx.x == 0);
  // Backwards, since the row's end is the likelier to be in the cache still.
#pragma unroll 1
  for (int begin = (width - 1) / step * step; begin >= 0; begin -= step) {
    Strip c = capped_strip(begin);
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) {
      const float d = Exponent(c[i], m.max, rate), t = cap ? FastDivide(c[i], cap) : 0;
      const float sum = Exponential(d) * (gradient.constant + gradient.slope * d);
      c[i] = (c.Column(i) == uint32_t(target) ? sum + gradient.target : sum) * rate * (1 - t * t);
    }
    c.Store(logits_grad, row, width);
  }
}

}  // namespace

void Logprobs(const Device& device, const LogprobsArgs& args) {
  if (!args.logits_grad) return LogprobsByParts(device, args);
  const dim3 block = StripBlock(args.width, kMaxThreads);
  Launch(LogprobsKernel, {Blocks(args.rows, block.y), block}, device, args,
         Rows(args.logits, DType::kFloat32, args.width),
         Rows(args.logits_grad, args.grad_dtype, args.width));
}

}  // namespace jk
