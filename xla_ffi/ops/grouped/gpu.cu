// A block lists one group's rows, so blocks exchange nothing and no atomics disturb the order. Each
// warp reads its own range of the ids twice: to count, and then to place.
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "ops/grouped/grouped.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kMaxWarps = 1024 / kWarpSize, kLoads = 4, kStep = kLoads * kWarpSize;

__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    GroupRowsKernel(const GroupRowsArgs args, int range) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  const int group = blockIdx.x, warp = threadIdx.y, lane = threadIdx.x;
  const int begin = Min(warp * range, args.rows), end = Min(begin + range, args.rows);

  int earlier = 0, own = 0;
#pragma unroll 8
  for (int row = begin + lane; row < end; row += kWarpSize) {
    const int found = args.GroupOf(row);
    earlier += found < group, own += found == group;
  }
  __shared__ int counts[kMaxWarps][2];
  earlier = WarpReduce(earlier, Plus{}), own = WarpReduce(own, Plus{});
  if (lane == 0) counts[warp][0] = earlier, counts[warp][1] = own;
  __syncthreads();
  const int share = lane < blockDim.y ? counts[lane][0] + (lane < warp ? counts[lane][1] : 0) : 0;
  int place = WarpReduce(share, Plus{});
  if (warp == 0 && lane == 0) args.starts[group] = place;

  for (int first = begin; own > 0 && first < end; first += kStep) {
    bool is_own[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = first + i * kWarpSize + lane;
      is_own[i] = row < end && args.GroupOf(row) == group;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint64_t votes = Ballot(is_own[i]), before = votes & ((uint64_t{1} << lane) - 1);
      if (is_own[i]) args.order[place + __popcll(before)] = first + i * kWarpSize + lane;
      place += __popcll(votes);
    }
  }
}

}  // namespace

void GroupRows(const Device& device, const GroupRowsArgs& args) {
  const int warps = Min(kMaxWarps, CeilDiv(args.rows, kStep));
  LaunchEarly(GroupRowsKernel, {unsigned(args.groups + 1), dim3(kWarpSize, warps)}, device, args,
              CeilDiv(CeilDiv(args.rows, warps), kWarpSize) * kWarpSize);
}

}  // namespace jk
