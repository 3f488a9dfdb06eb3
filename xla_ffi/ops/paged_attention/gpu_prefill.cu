// The portable prefill kernel. A block's warps own rows and share tiles of keys and values; the
// values arrive during Q·Kᵀ, and the next keys during P·V.
#include "attention/gpu_pages.h"
#include "attention/gpu_warp.h"
#include "ops/paged_attention/gpu.h"
#include "ops/paged_attention/gpu_split.h"

namespace jk::gpu {
namespace {

template <typename F, bool kExact>
struct Shape {
  // As large as the registers allow, and then the shared memory.
  static constexpr int kRowTiles = kExact || F::kFloat32 || F::kDim > 128 ? 1 : 2;
  static constexpr int kKeyTiles = kExact || F::kFloat32                         ? kExactKeyTiles<F>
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

template <typename F, bool kExact>
JK_DEVICE void AttendBlock(const TiledArgs& args, const Splits& splits, const PrefillBlock& found) {
  using S = Shape<F, kExact>;
  const typename S::Queries q{DynamicShared<char>()};
  char* keys = q.data + S::Queries::kBytes;
  char* values = keys + S::kTileBytes;
  float* undo = reinterpret_cast<float*>(values + S::kTileBytes);
  // In shared memory, since the loop below has no registers to spare.
  PrefillBlock& block = *reinterpret_cast<PrefillBlock*>(undo + S::kRows);
  if (threadIdx.x == 0) block = found;
  __syncthreads();

  const int first_row = threadIdx.x / kWarpSize * S::kRowTiles * kTile;
  const typename S::Queries own_q{q.data + first_row * S::Queries::kPanelWidth};

  int first_key = Splits::FirstKey(block, kExact ? S::kKeys : kTile);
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
  PieceSums<F::kDim / kTile> pieces;
#pragma unroll 1
  for (; first_key < block.end; first_key += S::kKeys) {
    if (kExact && KeyPiece::StartsAt(first_key)) {
      pieces.Add(attention.softmax[0], attention.out[0]);
      attention.softmax[0].Reset(false);
    }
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

  const OutputStage stage{own_q.data};
  if constexpr (kExact) {
    pieces.Add(attention.softmax[0], attention.out[0]);
    StoreRows<F>(args, block, first_row, pieces.Softmax(), pieces.out, stage);
  } else {
#pragma unroll
    for (int m = 0; m < S::kRowTiles; ++m) {
      splits.Store<F>(args, block, first_row + m * kTile, attention.softmax[m], attention.out[m],
                      stage);
    }
  }
}

// Only packed sequences, which are exact, can have more work than there are blocks.
template <typename F, bool kExact>
__global__ void __launch_bounds__((Shape<F, kExact>::kThreads))
    PrefillKernel(const JK_GRID_CONSTANT TiledArgs args, const JK_GRID_CONSTANT Splits splits) {
  const unsigned count = splits.Blocks(args);
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < count; index += gridDim.x) {
    const PrefillBlock found = splits.Find(args, index, count);
    if (found.rows > 0) AttendBlock<F, kExact>(args, splits, found);
    if (!kExact) return;
    __syncthreads();
  }
}

template <typename F, bool kExact>
void LaunchPrefill(const Device& device, const TiledArgs& args) {
  using S = Shape<F, kExact>;
  const Splits splits = PlanSplits(device, args, S::kRows);
  constexpr int kUsualPacked = 64;  // There is room for far more sequences than are ever live.
  const int spare = args.live ? Max(args.sequences - kUsualPacked, 0) : 0;
  Launch(PrefillKernel<F, kExact>,
         {splits.MostBlocks(args) - spare * args.cache.heads, S::kThreads, S::kBytes}, device, args,
         splits);
  MergeSplits(device, args, splits);
}

}  // namespace

void Prefill(const Device& device, const TiledArgs& args) {
  if (args.exact) {
    VisitExactFormat(args,
                     [&](auto format) { LaunchPrefill<decltype(format), true>(device, args); });
  } else {
    VisitFormat(args, [&](auto format) { LaunchPrefill<decltype(format), false>(device, args); });
  }
}

}  // namespace jk::gpu
