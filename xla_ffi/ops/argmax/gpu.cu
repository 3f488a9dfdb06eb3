#include "gpu/reduce.h"
#include "ops/argmax/gpu.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

// A row of threads takes piece blockIdx.y of a row.
__global__ void __launch_bounds__(kThreads)
    ArgmaxKernel(const ArgmaxArgs args, const Rows x, const Pieces pieces) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const uint32_t end = row < args.rows ? pieces.End(blockIdx.y) : 0;
  Leader leader;
  for (uint32_t begin = pieces.Begin(blockIdx.y); begin < end; begin += blockDim.x * Strip::kSize) {
    Strip strip(x, row, begin, end, -Infinity());
    leader.See(strip);
  }
  const Rank first = RowReduce(leader.rank(), Least{});
  if (threadIdx.x > 0 || row >= args.rows) return;
  if (pieces.count == 1) {
    args.ids[row] = PlaceOf(first);
  } else {
    args.partials[row * pieces.count + blockIdx.y] = first;
  }
}

// One warp for each row.
__global__ void __launch_bounds__(kWarpSize)
    MergeKernel(const Rank* partials, uint32_t pieces, int32_t* ids) {
  Rank first = kLastRank;
#pragma unroll 8
  for (uint32_t piece = threadIdx.x; piece < pieces; piece += kWarpSize) {
    first = Min(first, partials[int64_t{blockIdx.x} * pieces + piece]);
  }
  first = WarpReduce(first, Least{});
  if (threadIdx.x == 0) ids[blockIdx.x] = PlaceOf(first);
}

}  // namespace

void Argmax(const Device& device, const ArgmaxArgs& args) {
  const Pieces pieces(args.rows, args.width, args.pieces, ResidentBlocks(ArgmaxKernel, kThreads));
  const dim3 block = pieces.count > 1 ? dim3(kThreads) : StripBlock(args.width, kThreads);
  Launch(ArgmaxKernel, {dim3(Blocks(args.rows, block.y), pieces.count), block}, device, args,
         Rows(args.x.data, args.x.dtype, args.width), pieces);
  if (pieces.count > 1) {
    Launch(MergeKernel, {Blocks(args.rows, 1), kWarpSize}, device, args.partials, pieces.count,
           args.ids);
  }
}

}  // namespace jk
