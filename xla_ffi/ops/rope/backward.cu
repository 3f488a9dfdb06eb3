// With g the gradient turned back, r = 1 / rms(x) and n = x r:
//   x_grad = r (g gain - n mean(g gain n)) + sum_grad,   weight_grad = the sum of g n.
// Each block adds its share of weight_grad into its own row of partial sums.
#include "common/sum_partials.h"
#include "ops/rope/gpu_tiling.h"

namespace jk {
namespace rope {
namespace {

template <typename T, int W>
JK_DEVICE void Finish(const HeadGroup& group, const Unit<W>& unit, int64_t start, Values<W> grad) {
  if (group.sum_grad)
    grad = grad + Unpack(unit.Read(static_cast<const T*>(group.sum_grad) + start));
  unit.Write(static_cast<T*>(group.out) + start, Pack<T>(grad));
}

JK_DEVICE uint32_t BlocksOfWork(const RopeArgs& args, const Tiling& tiling, int g) {
  return CeilDiv(static_cast<uint32_t>(args.rows) * tiling.runs[g].value, blockDim.y);
}

template <typename T, Pairing kPairing>
__global__ void __launch_bounds__(kThreads, 4)
    WideKernel(const JK_GRID_CONSTANT RopeArgs args, const JK_GRID_CONSTANT Tiling tiling) {
  const GroupBlock block = LocateBlock(tiling);
  const HeadGroup& group = args.groups[block.group];
  const Unit<kWide> own(args, group, threadIdx.x, true);
  const Values<kWide> gains = own.Gains(args, group);
  Values<kWide> sums = {};

  const uint32_t work = BlocksOfWork(args, tiling, block.group);
  for (uint32_t index = block.index; index < work; index += block.count) {
    const Run run = LocateRun(args, tiling, block.group, index);
    const Unit<kWide> unit(args, group, threadIdx.x, run.count > 0);
    const int64_t first = int64_t{run.first} * args.head_dim;
    const T* grads = static_cast<const T*>(group.in) + run.row * group.in_stride + first;
    const T* saved = static_cast<const T*>(group.saved);
    int64_t start = run.row * group.out_stride + first;

    auto next_grad = unit.Read(grads), next_x = unit.Read(saved + start, group.normalize);
    const Turn<kWide, kPairing> turn(args.rotation, run, unit);
#pragma unroll 1
    for (int h = 0; h < tiling.run; ++h, start += args.head_dim) {
      Values<kWide> g = turn(unit, Unpack(next_grad));
      const Values<kWide> x = Unpack(next_x);
      next_grad = unit.Read(grads += args.head_dim, h + 1 < run.count);
      next_x = unit.Read(saved + start + args.head_dim, h + 1 < run.count && group.normalize);
      if (h + 2 < run.count) {
        unit.Prefetch(grads + args.head_dim);
        if (group.normalize) unit.Prefetch(saved + start + 2 * args.head_dim);
      }
      if (group.normalize) {
        const float r = InverseRms(args, Dot(x, x));
        const Values<kWide> n = x * r;
        if (h < run.count) sums = sums + g * n;
        g = g * gains;
        g = (g + n * -HeadMean(args, Dot(g, n))) * r;
      }
      if (h < run.count) Finish<T>(group, unit, start, g);
    }
  }

  if (!group.partials) return;
  __shared__ Packed<float, 2 * kWide> staging[kThreads];
  float* rows = reinterpret_cast<float*>(staging);
  own.Write(rows + threadIdx.y * args.head_dim, Pack<float>(sums));
  __syncthreads();
  const int threads = blockDim.x * blockDim.y;
  for (int d = threadIdx.y * blockDim.x + threadIdx.x; d < args.head_dim; d += threads) {
    float sum = 0;
    for (int row = 0; row < blockDim.y; ++row) sum += rows[row * args.head_dim + d];
    group.partials[int64_t{block.index} * args.head_dim + d] = sum;
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarpSize)
    AnyShapeKernel(const JK_GRID_CONSTANT RopeArgs args, const JK_GRID_CONSTANT Tiling tiling) {
  const GroupBlock block = LocateBlock(tiling);
  const HeadGroup& group = args.groups[block.group];
  const int units = CeilDiv(args.head_dim, 2);

  const uint32_t work = BlocksOfWork(args, tiling, block.group);
  for (uint32_t index = block.index; index < work; index += block.count) {
    const Run run = LocateRun(args, tiling, block.group, index);
    const int64_t first = int64_t{run.first} * args.head_dim;
    const int64_t start = run.row * group.out_stride + first;
    const auto gradient = [&](const Unit<1>& unit) {
      const T* grads = static_cast<const T*>(group.in) + run.row * group.in_stride + first;
      return Turn<1, Pairing::kHalves>(args.rotation, run, unit)(unit, Unpack(unit.Read(grads)));
    };
    const auto saved = [&](const Unit<1>& unit) {
      return Unpack(unit.Read(static_cast<const T*>(group.saved) + start, group.normalize));
    };

    float r = 1, mean = 0;
    if (group.normalize) {
      float squares = 0, dot = 0;
      for (int u = threadIdx.x; u < units; u += kWarpSize) {
        const Unit<1> unit(args, group, u, true);
        const Values<1> x = saved(unit);
        squares += Dot(x, x), dot += Dot(gradient(unit) * x, unit.Gains(args, group));
      }
      r = InverseRms(args, squares), mean = HeadMean(args, dot) * r;
    }
    for (int u = threadIdx.x; u < units; u += kWarpSize) {
      const Unit<1> unit(args, group, u, true);
      const Values<1> g = gradient(unit), n = saved(unit) * r;
      Finish<T>(group, unit, start, (g * unit.Gains(args, group) + n * -mean) * r);
      if (group.partials) {
        float* partial = group.partials + int64_t{block.index} * args.head_dim;
        unit.Write(partial, Pack<float>(Unpack(unit.Read(partial, index != block.index)) + g * n));
      }
    }
  }
}

}  // namespace
}  // namespace rope

void NormRopeBackward(const Device& device, const RopeArgs& args) {
  using namespace rope;
  Require(args.rotation.pairing != Pairing::kDense, "a norm needs a table");
  const Plan plan = MakePlan(args, /*longest_run=*/8, kThreads);
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    const auto wide = args.rotation.pairing == Pairing::kHalves ? WideKernel<T, Pairing::kHalves>
                                                                : WideKernel<T, Pairing::kAdjacent>;
    Launch(plan.wide ? wide : AnyShapeKernel<T>, {plan.blocks(), plan.block}, device, args,
           plan.tiling);
  });
  for (int g = 0; g < RopeArgs::kGroups; ++g) {
    const HeadGroup& group = args.groups[g];
    if (!group.partials) continue;
    SumPartials(device, group.partials, plan.blocks(g), args.head_dim, args.head_dim,
                group.weight_grad);
  }
}

}  // namespace jk
