// Latent attention on Hopper. A block has 64 rows, and each of its two warpgroups sums half of
// their values. The first also takes the scores and their softmax, and hands the weights on. The
// second copies the tiles, each of which is both keys and values.
#include "attention/gpu_pages.h"
#include "gpu/pipeline_hopper.h"
#include "ops/paged_attention/gpu_decode.h"
#include "ops/paged_attention/gpu_wide.h"

namespace jk::gpu {

#if defined(JK_HOPPER_HOST)
namespace {

using namespace hopper;

template <typename T>
struct Latent {
  using Sums = WideSums<T>;
  static constexpr int kRows = kGroupRows, kKeys = 64, kThreads = 2 * kGroupThreads;
  static constexpr int kKeyTiles = kKeys / kTile, kHalf = kWideValueDim / 2, kStages = 2;
  static constexpr int kRowFloats = kPartialFloats<kWideValueDim>;
  using Matrix = SharedMatrix<T, kKeys, kWideKeyDim>;

  struct Shared {
    char q[Matrix::kBytes], tiles[kStages][Matrix::kBytes];  // and at the end, the partial rows
    Chunk weights[kKeyTiles][kGroupThreads];
    RowFactors decays[kGroupThreads];
    Ring<kStages> tile_ring;
    Ring<1> weight_ring;
    unsigned uses;  // of both rings, by the calls so far
  };
  static constexpr int kBytes = sizeof(Shared);

#if defined(JK_HOPPER_DEVICE)
  using Half = Accumulator[kHalf / kTile];

  JK_DEVICE static char* Prepare() {
    Shared& shared = AlignedShared<Shared>();
    if (threadIdx.x == 0) {
      shared.tile_ring.Init(kGroupThreads, kThreads / kWarpSize);
      shared.weight_ring.Init(kGroupThreads, kGroupThreads / kWarpSize);
      shared.uses = 0;
    }
    __syncthreads();
    return shared.q;
  }

  JK_DEVICE static void Attend(const TiledArgs& args, const QueryBlock& block, char*) {
    Shared& shared = AlignedShared<Shared>();
    // The shuffles tell the compiler that all lanes agree, so descriptors stay in uniform
    // registers.
    const int warp = Shuffle<int>(threadIdx.x / kWarpSize, 0);
    const unsigned first = Shuffle(shared.uses, 0);
    const unsigned end = first + Shuffle(Max(CeilDiv(Splits::Keys(block), kKeys), 1), 0);
    Half out = {};
    TileSoftmax softmax;
    softmax.Reset(block.bad);
    if (warp < 4) {
      Lead(args, block, shared, first, end, warp, softmax, out);
    } else {
      Follow(args, block, shared, first, end, out);
    }
    __syncthreads();
    if (threadIdx.x == 0) shared.uses = end;
    Publish(args, block, reinterpret_cast<float*>(shared.q), warp, softmax, out);
  }

  JK_DEVICE static Partial<Sums> Read(char* shared, int row, int d) {
    return Partial<Sums>::Read(reinterpret_cast<float*>(shared) + row * kRowFloats, d);
  }

 private:
  JK_DEVICE static void AddValues(Shared& shared, unsigned use, int half,
                                  const Tile<T> (&weights)[kKeyTiles], Half& out) {
    StartSums(out, weights, Matrix{shared.tiles[use % kStages] + half * kHalf * kKeys * sizeof(T)});
    WaitForProducts<0>();
    Pin(out);
    shared.tile_ring.Release(use);
  }

  JK_DEVICE static void Lead(const TiledArgs& args, const QueryBlock& block, Shared& shared,
                             unsigned use, unsigned end, int warp, TileSoftmax& softmax,
                             Half& out) {
    AwaitEarlierKernels();
    shared.tile_ring.WaitForData(use);
#pragma unroll 1
    for (int key = Splits::FirstKey(block);; key += kKeys) {
      Accumulator scores[kKeyTiles];
      FenceShared();
      StartScores(scores, Matrix{shared.q}, Matrix{shared.tiles[use % kStages]});
      WaitForProducts<0>();
      Pin(scores);
      RowFactors scale = RowFactors::All(args.scale * kLog2E);
      AdjustScores<false>(args, block, warp * kTile, key, scores, scale);
      softmax.Absorb(scores, scale);
      Tile<T> weights[kKeyTiles];
      Barrier& handed = shared.weight_ring.WaitForRoom(use);
#pragma unroll
      for (int n = 0; n < kKeyTiles; ++n) {
        weights[n] = ToTile<T>(scores[n]);
        shared.weights[n][threadIdx.x] = BitCast<Chunk>(weights[n]);
      }
      shared.decays[threadIdx.x] = softmax.decay;
      handed.Arrive();
      softmax.Rescale(out);
      AddValues(shared, use, 0, weights, out);
      if (++use == end) return;
      shared.tile_ring.WaitForData(use);
    }
  }

  JK_DEVICE static void Follow(const TiledArgs& args, const QueryBlock& block, Shared& shared,
                               unsigned use, unsigned end, Half& out) {
    const int thread = threadIdx.x - kGroupThreads;
    PageReader<T, kWideKeyDim, kKeys, kGroupThreads> reader(args, block, thread);
    int key = Splits::FirstKey(block);
    reader.Seek(key);
    AwaitEarlierKernels();
    CopyQueries<kGroupThreads>(args, block, thread, Matrix{shared.q});
#pragma unroll 1
    for (unsigned next = use; use != end;) {
      if (next != end) {
        Barrier& filled = shared.tile_ring.WaitForRoom(next);
        reader.CopyKeys(shared.tiles[next % kStages]);
        filled.ArriveWithCopies();
        reader.Seek(key += kKeys);
        if (++next - use < kStages) continue;
      }
      Tile<T> weights[kKeyTiles];
      TileSoftmax softmax;
      shared.weight_ring.WaitForData(use);
#pragma unroll
      for (int n = 0; n < kKeyTiles; ++n) weights[n] = BitCast<Tile<T>>(shared.weights[n][thread]);
      softmax.decay = shared.decays[thread];
      shared.weight_ring.ReleaseByLane(use);
      softmax.Rescale(out);
      FenceShared();
      AddValues(shared, use++, 1, weights, out);
    }
  }

  JK_DEVICE static void Publish(const TiledArgs& args, const QueryBlock& block, float* rows,
                                int warp, TileSoftmax softmax, Half& out) {
    const int first_row = warp % 4 * kTile, half = warp / 4;
    softmax.Reduce();
    const RowFactors spoilt = args.starts ? Spoilt(out) : RowFactors::All(0);
    const auto own = [&](int r) { return rows + (first_row + TileRow(r)) * kRowFloats; };
#pragma unroll
    for (int i = 0; first_row < block.rows && i < kHalf / kTile * kLanePairs; ++i) {
      const int t = i / kLanePairs, e = i % kLanePairs * 2;
      Store(own(RowSlot(e)) + half * kHalf + t * kTile + TileColumn(e),
            Floats<2>{{out[t].x[e], out[t].x[e + 1]}});
    }
    // Either half may mark a row as unfinished, so they take turns.
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      if (turn == 1) __syncthreads();
#pragma unroll
      for (int r = 0; turn == half && TileColumn(0) == 0 && r < kLaneRows; ++r) {
        float* sums = own(r) + kWideValueDim;
        if (turn == 0) Store(sums, Floats<2>{{softmax.rows[r].peak, softmax.rows[r].total}});
        if (spoilt.of[r] != 0) sums[0] = UnfinishedLse();
      }
    }
  }
#endif
};

template <typename S>
__global__ void __launch_bounds__(MaxThreads(S::kThreads), 1)
    LatentDecodeKernel(const JK_GRID_CONSTANT TiledArgs args) {
#if defined(JK_HOPPER_DEVICE)
  decode::DecodeShare<S>(args, S::Prepare());
#endif
}

template <typename S>
__global__ void __launch_bounds__(MaxThreads(S::kThreads), 1)
    LatentPrefillKernel(const JK_GRID_CONSTANT TiledArgs args,
                        const JK_GRID_CONSTANT Splits splits) {
#if defined(JK_HOPPER_DEVICE)
  PrefillWideBlock<S>(args, splits, S::Prepare());
#endif
}

template <typename S>
bool TryLaunch(const Device& device, const TiledArgs& args) {
  if (!CanRun(LatentDecodeKernel<S>)) return false;
  decode::LaunchDecode<S>(device, args, LatentDecodeKernel<S>);
  LaunchWidePrefill<S>(LatentPrefillKernel<S>, device, args);
  return true;
}

}  // namespace

bool LatentOnHopper(const Device& device, const TiledArgs& args) {
  // The kernel always multiplies the widest head, so a narrow one goes faster elsewhere.
  if (!args.cache.is_latent || args.cache.head_dim <= kMaxTiledHeadDim) return false;
  if (args.dtype == DType::kFloat16) return TryLaunch<Latent<Float16>>(device, args);
  return args.dtype == DType::kBFloat16 && TryLaunch<Latent<BFloat16>>(device, args);
}

#else

bool LatentOnHopper(const Device&, const TiledArgs&) { return false; }

#endif

}  // namespace jk::gpu
