// Quantised weights times a few tokens, on the matrix units, in bfloat16.
//
// A sum may take its terms in any order, so the four lanes that share a row of a tile each read a
// whole run and decode it straight into their operands: a step is four runs, or eight tiles. A
// small kernel first writes x in the same order, so the main loop needs no shared memory or
// barrier.
#include "gpu/mma.h"
#include "ops/linear/gpu.h"

namespace jk::gpu {
namespace {

constexpr int kStepRuns = 4, kStepTiles = kRun / 4, kStepSize = kStepTiles * kWarpSize;
constexpr int kRowTiles = 2, kRows = kRowTiles * kTile, kMaxThreads = 512;
static_assert(kStepRuns * kRun == kGpuTileColumns);

// No more shared memory than the warps need: the rest is the L1 cache, which holds x.
using WarpSums = float[kTile][kRows + 8];

struct alignas(sizeof(Tile<BFloat16>)) StoredTile : Tile<BFloat16> {};

JK_DEVICE int RunOfLane() { return Lane() / kRowLaneBit % kStepRuns; }

// Puts four values of a run in one of a lane's rows.
JK_DEVICE void SetRow(Tile<BFloat16>& tile, int slot, const Floats<4>& values) {
  tile.pairs[slot] = PackPair<BFloat16>(values[0], values[1]);
  tile.pairs[slot + kLaneRows] = PackPair<BFloat16>(values[2], values[3]);
}

// Writes [token tiles, steps, kStepTiles, lanes], with zeros past the ends. A warp takes a tile.
__global__ void __launch_bounds__(kStepSize)
    ArrangeKernel(const LinearArgs args, StoredTile* tiles) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  const int64_t column =
      (blockIdx.x * kStepRuns + RunOfLane()) * kRun + threadIdx.x / kWarpSize * 4;
  StoredTile tile;
#pragma unroll
  for (int slot = 0; slot < kLaneRows; ++slot) {
    const int64_t token = blockIdx.y * kTile + TileRow(slot);
    const bool inside = token < args.tokens && column < args.width;
    SetRow(tile, slot, inside ? Load<4>(args.x, token * args.width + column) : Splat<4>(0));
  }
  tiles[(int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x] = tile;
}

template <typename F>
struct Step {
  StoredRun<F> runs[kRowTiles][kLaneRows];

  // Past an edge it repeats the last row or run; x is zero for that run.
  JK_DEVICE void Read(const QuantizedMatrix& matrix, uint32_t first_row, uint32_t step) {
    const uint32_t run = Min<uint32_t>(step * kStepRuns + RunOfLane(), matrix.runs - 1);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int slot = 0; slot < kLaneRows; ++slot) {
        const uint32_t row = Min<uint32_t>(first_row + r * kTile + TileRow(slot), matrix.rows - 1);
        runs[r][slot].Read(matrix, row, run);
      }
    }
  }

  JK_DEVICE Tile<BFloat16> Decode(int r, int i) const {
    Tile<BFloat16> tile;
#pragma unroll
    for (int slot = 0; slot < kLaneRows; ++slot) {
      const GroupScale w = runs[r][slot].header.Scale(4 * i / F::kGroup);
      const float offset = -kByteBias<F> * w.scale - w.minimum;
      const uint32_t word = runs[r][slot].Word(i);
      Floats<4> values;
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = BiasedLevel<F>(word, j) * w.scale + offset;
      SetRow(tile, slot, values);
    }
    return tile;
  }
};

// A block takes kRowTiles tiles of rows and kTokenTiles of tokens. Its warps share out the steps.
// Blocks with the same rows are neighbours, so that all but one find them in the cache.
template <typename F, int kTokenTiles>
__global__ void __launch_bounds__(kMaxThreads, 1)
    MatmulKernel(const LinearArgs args, const StoredTile* tiles, Divisor token_blocks) {
  const uint32_t row_block = token_blocks.Quotient(blockIdx.x), first_row = row_block * kRows;
  const uint32_t first_tile = (blockIdx.x - row_block * token_blocks.value) * kTokenTiles;
  const uint32_t steps = CeilDiv(static_cast<uint32_t>(args.quantized.runs), kStepRuns);
  const uint32_t warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;

  Accumulator sums[kTokenTiles][kRowTiles] = {};
#pragma unroll 1
  for (uint32_t step = warp; step < steps; step += warps) {
    Step<F> weights;
    weights.Read(args.quantized, first_row, step);
    if (step == warp) AwaitEarlierKernels();
    const StoredTile* x = tiles + (uint64_t{first_tile} * steps + step) * kStepSize + Lane();
#pragma unroll
    for (int i = 0; i < kStepTiles; ++i) {
      Tile<BFloat16> w[kRowTiles];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) w[r] = weights.Decode(r, i);
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        const StoredTile tokens = x[uint64_t{steps} * (t * kStepSize) + i * kWarpSize];
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) Mma<BFloat16>(sums[t][r], tokens, w[r]);
      }
    }
  }

  WarpSums* partials = DynamicShared<WarpSums>();
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) {
    if (t > 0) __syncthreads();
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int e = 0; e < kLaneElements; ++e) {
        partials[warp][TileRow(RowSlot(e))][r * kTile + TileColumn(e)] = sums[t][r].x[e];
      }
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < kTile * kRows; i += blockDim.x) {
      const int64_t token = (first_tile + t) * kTile + i / kRows, row = first_row + i % kRows;
      if (token >= args.tokens || row >= args.rows) continue;
      float sum = 0;
#pragma unroll 1
      for (uint32_t other = 0; other < warps; ++other) sum += partials[other][i / kRows][i % kRows];
      StoreResult(args, token * args.rows + row, WithBias(args, row, sum));
    }
  }
}

template <typename F, int kTokenTiles>
void LaunchMatmul(const Device& device, const LinearArgs& args) {
  static_assert(kGpuTileTokens % (kTokenTiles * kTile) == 0);
  const unsigned steps = Blocks(args.quantized.runs, kStepRuns);
  const unsigned token_blocks = Blocks(args.tokens, kTokenTiles * kTile);
  const unsigned token_tiles = token_blocks * kTokenTiles;
  StoredTile* tiles = args.Scratch<StoredTile>(int64_t{token_tiles} * steps * kStepSize);
  LaunchEarly(ArrangeKernel, {dim3(steps, token_tiles), kStepSize}, device, args, tiles);
  const unsigned blocks = Blocks(CeilDiv(args.rows, kRows) * token_blocks, 1);
  // As many warps as keep all blocks resident together.
  unsigned warps = kMaxThreads / kWarpSize;
  const unsigned resident_warps = warps * Multiprocessors();
  while (warps > 4 && uint64_t{warps} * blocks > resident_warps) warps /= 2;
  warps = Min(warps, steps);
  LaunchEarly(MatmulKernel<F, kTokenTiles>, {blocks, warps * kWarpSize, warps * sizeof(WarpSums)},
              device, args, tiles, Divisor(token_blocks));
}

}  // namespace

void QuantizedMatmul(const Device& device, const LinearArgs& args) {
  VisitFormat(args.quantized.qtype, [&](auto format) {
    if (args.tokens <= kTile) return LaunchMatmul<decltype(format), 1>(device, args);
    LaunchMatmul<decltype(format), 2>(device, args);
  });
}

}  // namespace jk::gpu
