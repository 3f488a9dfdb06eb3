// Decode for heads of which one warp can hold 16. The warps of a block share out a piece's keys.
#include "ops/paged_attention/gpu_decode.h"

#include "attention/gpu_pages.h"
#include "attention/gpu_warp.h"
#include "ops/paged_attention/gpu.h"

namespace jk::gpu {
namespace {

// Short rows come 32 keys at a time, which halves the work that each step repeats.
template <typename F>
constexpr int kBestKeyTiles = F::kDim * sizeof(typename F::Stored) <= 128 && !F::kFloat32 ? 2 : 1;

template <typename F, int kKeyTiles>
struct Shape {
  using Queries = SharedMatrix<typename F::Operand, kDecodeRows, F::kDim>;
  static constexpr int kRowBytes = F::kDim * sizeof(typename F::Stored);
  static constexpr int kKeys = kKeyTiles * kTile, kTileBytes = kKeys * kRowBytes;
  static constexpr int kHeaderBytes = Queries::kBytes + 128;  // and InterleaveQueries' factors

  // Each warp streams every kWarps-th tile of keys through a ring of its own.
  static constexpr int kStages = kWarpSize == 64 ? 1 : kTileBytes <= 2048 ? 3 : 2;
  static constexpr int kRingBytes =
      CeilDiv(Max(kStages * 2 * kTileBytes, kTile* kPartialFloats<F::kDim> * 4), 128) * 128;
  static constexpr int kFit = (kPortableSharedBytes - kHeaderBytes) / kRingBytes;
  static constexpr int kWarps = kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kBytes = kHeaderBytes + kWarps * kRingBytes;
  static constexpr int kRows = kTile, kResident = F::kDim <= 128 && !F::kFloat32 ? 3 : 1;
  using Sums = F;

  JK_DEVICE static void Attend(const TiledArgs& args, const QueryBlock& block, char* shared);

  JK_DEVICE static Partial<F> Read(char* shared, int row, int d) {
    Partial<F> sum;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const auto* rows = reinterpret_cast<float*>(shared + kHeaderBytes + warp * kRingBytes);
      sum.Add(Partial<F>::Read(rows + row * kPartialFloats<F::kDim>, d));
    }
    return sum;
  }
};

// Leaves each warp's partial rows at the start of its ring.
template <typename F, int kKeyTiles>
JK_DEVICE void Shape<F, kKeyTiles>::Attend(const TiledArgs& args, const QueryBlock& block,
                                           char* shared) {
  const int warp = threadIdx.x / kWarpSize;
  const Queries q{shared};
  float* undo = reinterpret_cast<float*>(shared + Queries::kBytes);
  char* ring = shared + kHeaderBytes + warp * kRingBytes;

  constexpr int kStride = kWarps * kKeys;
  const int first_key = block.begin / kTile * kTile + warp * kKeys;
  const int steps = CeilDiv(Max(block.end - first_key, 0), kStride);
  PageReader<typename F::Stored, F::kDim, kKeys, kWarpSize, true> reader(args, block, Lane());
  reader.Seek(first_key);
  AwaitEarlierKernels();
  CopyQueries<kThreads>(args, block, threadIdx.x, q);
  CommitCopies();

  WarpAttention<F, 1, kKeyTiles> attention;
  const auto stage = [&](unsigned step) { return ring + step % kStages * 2 * kTileBytes; };
#pragma unroll 1
  for (int step = 1 - kStages; step < Max(steps, 1); ++step) {
    if (const int ahead = step + kStages - 1; ahead < steps) {
      reader.CopyKeys(stage(ahead));
      reader.CopyValues(stage(ahead) + kTileBytes);
      reader.Seek(first_key + (ahead + 1) * kStride);
    }
    CommitCopies();
    if (step == 0) {
      WaitForCopies<kStages>();
      __syncthreads();
      if constexpr (F::kInterleaved) {
        InterleaveQueries<kThreads>(q, args.dtype, undo);
        __syncthreads();
      }
      attention.Start(args, block, undo);
    }
    if (step < 0 || step >= steps) continue;
    WaitForCopies<kStages - 1>();
    SyncWarp();
    attention.MultiplyKeys(args, q, stage(step));
    attention.Softmax(args, block, 0, first_key + step * kStride);
    attention.MultiplyValues(args, stage(step) + kTileBytes);
    SyncWarp();
  }

  if (block.rows > args.group) MarkSpoiltRows(attention.softmax[0], attention.out[0]);
  StorePartialRows<F>(reinterpret_cast<float*>(ring), block.rows, attention.softmax[0],
                      attention.out[0]);
}

}  // namespace

void Decode(const Device& device, const TiledArgs& args) {
  VisitFormat(args, [&](auto format) {
    using F = decltype(format);
    // The exception: FP8 values of a split cache copy much faster 16 keys at a time.
    if constexpr (F::kFp8) {
      if (args.transposed_values) return decode::LaunchDecode<Shape<F, 1>>(device, args);
    }
    using S = Shape<F, kBestKeyTiles<F>>;
    // A short context is all latency, so the commonest call has a kernel of its own.
    if constexpr (F::kDim == 128 && sizeof(typename F::Stored) == 2) {
      if (!args.starts) return decode::LaunchDecode<S>(device, args, decode::DecodeKernel<S, true>);
    }
    decode::LaunchDecode<S>(device, args);
  });
}

}  // namespace jk::gpu
