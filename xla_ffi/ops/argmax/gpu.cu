#include "gpu/reduce.h"
#include "ops/argmax/gpu.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kThreads = kArgmaxMaxPieces;

// A row of threads takes piece blockIdx.y of a row. If kWide, it is the whole block.
template <bool kWide>
__global__ void __launch_bounds__(kThreads)
    ArgmaxKernel(const ArgmaxArgs args, const Rows x, const Pieces pieces) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const uint32_t end = row < args.rows ? pieces.End(blockIdx.y) : 0;
  const int threads = kWide ? kThreads : blockDim.x;
  Leader leader;
  for (uint32_t begin = pieces.Begin(blockIdx.y); begin < end; begin += threads * Strip::kSize) {
    Strip strip(begin, threads);
    strip.Load(x, row, end);
    strip.FillFrom(end, -Infinity());
    leader.See(strip);
  }
  const Rank first =
      kWide ? BlockReduce<kThreads>(leader.rank(), Least{}) : RowReduce(leader.rank(), Least{});
  if (threadIdx.x > 0 || row >= args.rows) return;
  if (pieces.count == 1) {
    args.ids[row] = PlaceOf(first);
  } else {
    args.partials[row * pieces.count + blockIdx.y] = first;
  }
}

__global__ void __launch_bounds__(kThreads)
    MergeKernel(const Rank* partials, uint32_t pieces, int32_t* ids) {
  const Rank own = partials[int64_t{blockIdx.x} * pieces + Min(threadIdx.x, pieces - 1)];
  const Rank first = BlockReduce<kThreads>(own, Least{});
  if (threadIdx.x == 0) ids[blockIdx.x] = PlaceOf(first);
}

}  // namespace

void Argmax(const Device& device, const ArgmaxArgs& args) {
  const Pieces pieces(args.rows, args.width, Min<int64_t>(args.pieces, kThreads),
                      4 * Multiprocessors());
  const dim3 block = StripBlock(args.width, kThreads);
  Launch(block.x == kThreads ? ArgmaxKernel<true> : ArgmaxKernel<false>,
         {dim3(Blocks(args.rows, block.y), pieces.count), block}, device, args,
         Rows(args.x.data, args.x.dtype, args.width), pieces);
  if (pieces.count > 1) {
    Launch(MergeKernel, {Blocks(args.rows, 1), kThreads}, device, args.partials, pieces.count,
           args.ids);
  }
}

}  // namespace jk
