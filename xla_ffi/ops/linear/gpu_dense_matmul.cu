// bfloat16 weights times a few tokens, on the matrix units.
//
// A sum may take its terms in any order, so each of the four lanes that share a row of a tile takes
// eight adjacent columns as its part of two tiles. Warps share out the columns, so x goes straight
// to registers. Weights pass through a ring of shared memory for each warp, so that many can be on
// their way before x is ready.
#include "gpu/mma.h"
#include "ops/linear/gpu.h"

namespace jk::gpu {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
// A warp's step is a cache line of each row, of which a lane has two chunks.
constexpr int kStep = kGpuMatmulColumns, kStepChunks = kStep / kChunk,
              kStride = kWarps * kStepChunks;

using Values = Packed<BFloat16, kChunk>;

// Rounds each product of two bfloat16 once.
JK_DEVICE Values Multiply(Values a, const Values& b) {
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) {
    a.words[i] = MultiplyAddPairs(a.words[i], b.words[i], kNegativeZeros);
  }
  return a;
}

template <int kRowTiles, int kTokenTiles>
struct Shape {
  static constexpr int kRows = kRowTiles * kTile, kTokens = kTokenTiles * kTile;
  static constexpr int kStages = 6 / kRowTiles;  // Two blocks fit on a multiprocessor.
  using Stage = Values[kRows][kStepChunks];
  // The sum of a token's squares follows its products.
  using Sums = float[kTokens][kRows + 8];

  // A warp's sums take the place of its ring.
  JK_INLINE static uint32_t WarpBytes(uint32_t width) {
    return Max(Min<uint32_t>(kStages, CeilDiv(width / kStep, kWarps)) * sizeof(Stage),
               sizeof(Sums));
  }
};

enum class Norm { kNone, kPlain, kWithOffset };

template <int kRowTiles, int kTokenTiles, Norm kNormKind>
__global__ void __launch_bounds__(kThreads, 2)
    DenseKernel(const LinearArgs args, const Divisor token_blocks) {
  using S = Shape<kRowTiles, kTokenTiles>;
  constexpr bool kNorm = kNormKind != Norm::kNone;
  // As many steps of x as registers hold.
  constexpr int kHeldSteps = kTokenTiles == 1         ? 5 - kRowTiles - kNorm
                             : kNorm || kRowTiles > 1 ? 1
                                                      : 2;
  const uint32_t warp = threadIdx.x / kWarpSize,
                 chunks = static_cast<uint32_t>(args.width) / kChunk;
  const int steps = (chunks / kStepChunks + kWarps - 1 - warp) / kWarps;
  const uint32_t row_block = token_blocks.Quotient(blockIdx.x);
  const uint32_t first_token = (blockIdx.x - row_block * token_blocks.value) * S::kTokens;
  // With an activation, the block's rows are the gates and then their partners.
  const uint32_t outputs = args.Outputs(), own_outputs = S::kRows >> bool(args.activation);
  const uint32_t first_output = row_block * own_outputs, warp_bytes = S::WarpBytes(args.width);
  char* const shared = DynamicShared<char>();
  char* const own_shared = shared + warp * warp_bytes;
  auto* const ring = reinterpret_cast<typename S::Stage*>(own_shared);

  // Past an edge these repeat the last row or token. Registers are too few for the rows.
  __shared__ uint32_t row_starts[S::kRows];
  if (const uint32_t i = threadIdx.x, partner = i >= own_outputs; i < S::kRows) {
    const uint32_t output = Min(first_output + i - partner * own_outputs, outputs - 1);
    row_starts[i] = (output + partner * outputs) * chunks;
  }
  __syncthreads();
  const uint32_t quarter = Lane() / kRowLaneBit % 4;
  uint32_t tokens[kTokenTiles][kLaneRows];
#pragma unroll
  for (int i = 0; i < kTokenTiles * kLaneRows; ++i) {
    const uint32_t token = first_token + i / kLaneRows * kTile + TileRow(i % kLaneRows);
    tokens[i / kLaneRows][i % kLaneRows] = Min<uint32_t>(token, args.tokens - 1) * chunks;
  }

  // Odd rows swap their halves, which keeps neighbouring lanes to different banks.
  const auto chunk_at = [](typename S::Stage& stage, uint32_t row, uint32_t chunk) {
    return &stage[row][chunk ^ row % 2 * 4];
  };
  const auto start_weights = [&](int step, typename S::Stage& stage) {
    if (step < steps) {
      const uint32_t chunk = Lane() % kStepChunks;
      const Values* from = static_cast<const Values*>(args.dense.data) +
                           (step * kStride + warp * kStepChunks + chunk);
      SyncWarp();
#pragma unroll
      for (int first_row = 0; first_row < S::kRows; first_row += kWarpSize / kStepChunks) {
        const uint32_t row = first_row + Lane() / kStepChunks;
        CopyReadOnceAsync(chunk_at(stage, row, chunk), from + row_starts[row], kChunkBytes);
      }
    }
    CommitCopies();
  };
#pragma unroll 1
  for (int step = 0; step < S::kStages; ++step) start_weights(step, ring[step]);
  if (kNorm) PrefetchNorm(args);

  AwaitEarlierKernels();
  AdmitNextKernel();  // Any sooner, and x would queue behind that kernel's weights.

  // A thread finishes several results together, which takes little longer than one. If registers
  // have room, it sends for their residual now.
  constexpr int kWidth = S::kTokens * S::kRows / kThreads;
  constexpr bool kHasRoom = kWidth == 1 && !kNorm;
  const uint32_t token = (threadIdx.x * kWidth << bool(args.activation)) / S::kRows;
  const uint32_t output = threadIdx.x * kWidth - token * own_outputs;
  const auto own_results = [&](bool is_due) {
    return Results<kWidth>(args, first_token + token, first_output + output,
                           is_due && token < S::kTokens && first_token + token < args.tokens);
  };
  const Results<kWidth> early = own_results(kHasRoom);

  Accumulator sums[kTokenTiles][kRowTiles] = {};
  float squares[kTokenTiles][kLaneRows] = {};
  auto* stage = ring;
#pragma unroll 1
  for (int first = 0; first < steps; first += kHeldSteps) {
    const uint32_t column = first * kStride + warp * kStepChunks + quarter;
    Values x[2 * kHeldSteps][kTokenTiles][kLaneRows], gain[2 * kHeldSteps];
#pragma unroll
    for (int i = 0; i < 2 * kHeldSteps; ++i) {
      if (first + i / 2 >= steps) break;
      const int offset = i / 2 * kStride + i % 2 * 4;
#pragma unroll
      for (int j = 0; j < kTokenTiles * kLaneRows; ++j) {
        x[i][j / kLaneRows][j % kLaneRows] =
            (static_cast<const Values*>(args.x.data) +
             (tokens[j / kLaneRows][j % kLaneRows] + column))[offset];
      }
      if (kNorm) gain[i] = (static_cast<const Values*>(args.norm.data) + column)[offset];
    }
#pragma unroll
    for (int i = 0; i < 2 * kHeldSteps; ++i) {
      if (first + i / 2 >= steps) break;
#pragma unroll
      for (int j = 0; kNorm && j < kTokenTiles * kLaneRows; ++j) {
        Values& values = x[i][j / kLaneRows][j % kLaneRows];
        squares[j / kLaneRows][j % kLaneRows] += Dot(Unpack(values), Unpack(values));
        if constexpr (kNormKind == Norm::kWithOffset) {  // The sum would not fit in bfloat16.
          values =
              Pack<BFloat16>(Unpack(values) * (Unpack(gain[i]) + Splat<kChunk>(args.norm_offset)));
        } else {
          values = Multiply(values, gain[i]);
        }
      }
      if (i % 2 == 0) WaitForCopies<S::kStages - 1>(), SyncWarp();
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        Values w[kLaneRows];
#pragma unroll
        for (int slot = 0; slot < kLaneRows; ++slot)
          w[slot] = *chunk_at(*stage, r * kTile + TileRow(slot), i % 2 * 4 + quarter);
#pragma unroll
        for (int j = 0; j < 2 * kTokenTiles; ++j) {
          const int half = j / kTokenTiles, t = j % kTokenTiles;
          Mma(sums[t][r], HalfOf(x[i][t], half), HalfOf(w, half));
        }
      }
      if (i % 2 == 0) continue;
      start_weights(first + i / 2 + S::kStages, *stage);
      if (++stage == ring + S::kStages) stage = ring;
    }
  }

  const Results<kWidth> results = kHasRoom ? early : own_results(true);
  SyncWarp();
  auto& own_sums = *reinterpret_cast<typename S::Sums*>(own_shared);
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kLanePairs; ++i) {
      const int r = i / kLanePairs, e = i % kLanePairs * 2;
      Store(&own_sums[t * kTile + TileRow(RowSlot(e))][r * kTile + TileColumn(e)],
            Floats<2>{{sums[t][r].x[e], sums[t][r].x[e + 1]}});
    }
#pragma unroll
    for (int slot = 0; slot < kLaneRows; ++slot) {
      const float total = kNorm ? RowSum(squares[t][slot]) : 0;
      if (kNorm && TileColumn(0) == 0) own_sums[t * kTile + TileRow(slot)][S::kRows] = total;
    }
  }
  __syncthreads();
  if (!results) return;
  Totals<kWidth> totals = {};
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    const float* row = (*reinterpret_cast<typename S::Sums*>(shared + other * warp_bytes))[token];
    totals.products = totals.products + Load<kWidth>(row + output);
    if (args.activation)
      totals.partners = totals.partners + Load<kWidth>(row + output + own_outputs);
    if (kNorm) totals.squares += row[S::kRows];
  }
  results.Finish(args, totals);
}

template <int kRowTiles, int kTokenTiles>
void LaunchTiles(const Device& device, const LinearArgs& args) {
  using S = Shape<kRowTiles, kTokenTiles>;
  const unsigned token_blocks = Blocks(args.tokens, S::kTokens);
  const unsigned blocks = Blocks(CeilDiv(args.rows, S::kRows) * token_blocks, 1);
  const auto kernel = !args.norm ? DenseKernel<kRowTiles, kTokenTiles, Norm::kNone>
                      : args.norm_offset == 0
                          ? DenseKernel<kRowTiles, kTokenTiles, Norm::kPlain>
                          : DenseKernel<kRowTiles, kTokenTiles, Norm::kWithOffset>;
  LaunchEarly(kernel, {blocks, kThreads, kWarps * S::WarpBytes(args.width)}, device, args,
              Divisor(token_blocks));
}

}  // namespace

void DenseMatmul(const Device& device, const LinearArgs& args) {
  Require(args.x.dtype == DType::kBFloat16 && args.dense.dtype == DType::kBFloat16 &&
              (!args.norm || args.norm.dtype == DType::kBFloat16) && args.width % kStep == 0,
          "several tokens take dense weights in bfloat16 only, with rows a multiple of 64 long");
  Require(args.tokens * args.width / kChunk <= INT32_MAX, "x is too large");
  // Larger blocks read x fewer times, but every multiprocessor should have one.
  const int64_t row_tiles = CeilDiv(args.rows, kTile), enough = Multiprocessors();
  const bool wide = args.tokens > kTile && 2 * row_tiles > enough;
  if (row_tiles > enough) return (wide ? LaunchTiles<2, 2> : LaunchTiles<2, 1>)(device, args);
  (wide ? LaunchTiles<1, 2> : LaunchTiles<1, 1>)(device, args);
}

}  // namespace jk::gpu
