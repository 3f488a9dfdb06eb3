// The portable prefill kernel. A block's warps own rows and share tiles of keys and values; the
// values arrive during Q·Kᵀ, and the next keys during P·V.
#include "attention/gpu_pages.h"
#include "attention/gpu_warp.h"
#include "ops/paged_attention/gpu.h"
#include "ops/paged_attention/gpu_split.h"

namespace jk::gpu {
namespace {

template <typename F>
struct Shape {
  // As large as the registers allow, and then the shared memory.
  static constexpr int kRowTiles = F::kFloat32 || F::kDim > 128 ? 1 : 2;
  static constexpr int kKeyTiles = F::kFloat32                                   ? 1
                                   : F::kDim > 128 || F::kFp8 || kWarpSize == 64 ? 2
                                                                                 : 4;
  static constexpr int kWarps = F::kDim <= 128 ? 4 : (F::kFloat32 ? 2 : 4) * 32 / kWarpSize;

  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRows = kWarps * kRowTiles * kTile, kKeys = kKeyTiles * kTile;
  using Queries = SharedMatrix<typename F::Operand, kRows, F::kDim>;
  static constexpr int kTileBytes = kKeys * F::kDim * sizeof(typename F::Stored);
  static constexpr int kBytes = Queries::kBytes + 2 * kTileBytes + 4 * kRows + sizeof(PrefillBlock);
  static_assert(kBytes <= kPortableSharedBytes);
};

template <typename F>
__global__ void __launch_bounds__(Shape<F>::kThreads)
    PrefillKernel(const JK_GRID_CONSTANT TiledArgs args, const JK_GRID_CONSTANT Splits splits) {
  using S = Shape<F>;
  const typename S::Queries q{DynamicShared<char>()};
  char* keys = q.data + S::Queries::kBytes;
  char* values = keys + S::kTileBytes;
  float* undo = reinterpret_cast<float*>(values + S::kTileBytes);
  // In shared memory, since the loop below has no registers to spare.
  PrefillBlock& block = *reinterpret_cast<PrefillBlock*>(undo + S::kRows);
  const unsigned count = splits.Blocks(args);
  if (blockIdx.x >= count) return;
  const PrefillBlock found = splits.Find(args, blockIdx.x, count);
  if (found.rows == 0) return;
  if (threadIdx.x == 0) block = found;
  __syncthreads();

  const int first_row = threadIdx.x / kWarpSize * S::kRowTiles * kTile;
  const typename S::Queries own_q{q.data + first_row * S::Queries::kPanelWidth};

  int first_key = Splits::FirstKey(block);
  PageReader<typename F::Stored, F::kDim, S::kKeys, S::kThreads> reader(args, block, threadIdx.x);
  reader.Seek(first_key);
  CopyQueries<S::kThreads>(args, block, threadIdx.x, q);
  reader.CopyKeys(keys);
  CommitCopies();
  WaitForCopies<0>();
  __syncthreads();
  if constexpr (F::kInterleaved) {
    InterleaveQueries<S::kThreads>(q, args.dtype, undo);
    __syncthreads();
  }

  WarpAttention<F, S::kRowTiles, S::kKeyTiles> attention;
  attention.Start(args, block, undo + first_row);
#pragma unroll 1
  for (; first_key < block.end; first_key += S::kKeys) {
    reader.CopyValues(values);
    CommitCopies();
    reader.Seek(first_key + S::kKeys);
    attention.MultiplyKeys(args, own_q, keys);
    WaitForCopies<0>();
    __syncthreads();

    if (first_key + S::kKeys < block.end) reader.CopyKeys(keys);
    CommitCopies();
    attention.Softmax(args, block, first_row, first_key);
    attention.MultiplyValues(args, values);
    WaitForCopies<0>();
    __syncthreads();
  }

#pragma unroll
  for (int m = 0; m < S::kRowTiles; ++m) {
    splits.Store<F>(args, block, first_row + m * kTile, attention.softmax[m], attention.out[m],
                    OutputStage{own_q.data});
  }
}

}  // namespace

void Prefill(const Device& device, const TiledArgs& args) {
  VisitFormat(args, [&](auto format) {
    using F = decltype(format);
    using S = Shape<F>;
    const Splits splits = PlanSplits(device, args, S::kRows);
    Launch(PrefillKernel<F>, {splits.MostBlocks(args), S::kThreads, S::kBytes}, device, args,
           splits);
    MergeSplits(device, args, splits);
  });
}

}  // namespace jk::gpu
