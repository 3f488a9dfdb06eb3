// Quantised weights times a few tokens. Weights go from memory to registers, and are decoded
// straight into the matrix instruction; only x passes through shared memory.
//
// A sum may take its terms in any order, so the four lanes that share a row of a tile each take a
// whole run: a step is four runs. A block's warps form a grid, in which they share out the weight's
// rows and, if those are too few to fill the GPU, the steps.
#include "gemm/product.h"
#include "gpu/reduce.h"

namespace jk::gpu {
namespace {

constexpr int kMaxThreads = 512, kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kRowTiles = 2, kWarpLines = kRowTiles * kTile, kLaneLines = kRowTiles * kLaneRows;
constexpr int kStepRuns = 4, kRunChunks = kRun / kPiece, kStepChunks = kStepRuns * kRunChunks;

using Values = Packed<BFloat16, kPiece>;

struct Plan {
  int row_warps, splits;     // A round is one step for each split.
  int tokens;                // the most in a tile
  int token_shift;           // 2^this threads fetch each token.
  int rounds, stage_rounds;  // x comes to shared memory a stage at a time.

  JK_INLINE int RoundChunks() const { return splits * kStepChunks; }
  JK_INLINE int StageChunks() const { return stage_rounds * RoundChunks(); }
  // A stage of each token, and then of the norm's weight, which may be twice as wide.
  JK_INLINE int BufferChunks() const { return (tokens + 2) * StageChunks(); }
  JK_INLINE int SumsWidth() const { return row_warps * kWarpLines + kPiece; }
  size_t SharedBytes() const {
    return Max((stage_rounds < rounds ? 2 : 1) * BufferChunks() * sizeof(Values),
               splits * tokens * SumsWidth() * sizeof(float));
  }
};

// A chunk's place in its token's part of a buffer, which spares readers from bank conflicts.
JK_DEVICE int Swizzled(int token, int chunk) {
  return chunk ^ ((chunk >> 3 & 1) | (token & 1) << 1);
}

// One thread's share of bringing x to shared memory.
class Input {
  const Values* row_;
  int token_, own_, threads_;

 public:
  float squares = 0;

  JK_DEVICE Input(const ProductJob& job, const Plan& plan, const ResultTile& tile) {
    token_ = threadIdx.x >> plan.token_shift, threads_ = 1 << plan.token_shift;
    own_ = token_ < tile.rows ? threadIdx.x & (threads_ - 1) : INT32_MAX;
    row_ = static_cast<const Values*>(job.down.dense.data) +
           int64_t{job.down.NearestLine(job.Down(tile), token_)} * (job.inputs / kPiece);
  }

  JK_DEVICE void Start(const ProductJob& job, const Plan& plan, const InputNorm& norm,
                       int stage) const {
    const int chunks = plan.StageChunks(), first = stage * chunks,
              count = job.inputs / kPiece - first;
    Values* buffer = DynamicShared<Values>() + stage % 2 * plan.BufferChunks();
    const auto copy = [&](Values* to, const Values* from, int i, int shift) {
      const bool is_inside = i < count << shift;
      CopyChunkAsync(to, from + (is_inside ? (first << shift) + i : 0),
                     is_inside ? kChunkBytes : 0);
    };
#pragma unroll 1
    for (int i = own_; i < chunks; i += threads_)
      copy(buffer + token_ * chunks + Swizzled(token_, i), row_, i, 0);
    const int shift = norm.weight.dtype == DType::kFloat32;
#pragma unroll 1
    for (int i = threadIdx.x; norm.weight && i < chunks << shift; i += blockDim.x) {
      copy(buffer + plan.tokens * chunks + i, static_cast<const Values*>(norm.weight.data), i,
           shift);
    }
    CommitCopies();
  }

  // Multiplies by the norm's weight. Its divisor waits for the end.
  JK_DEVICE const Values* Finish(const Plan& plan, const InputNorm& norm, int stage) {
    const int chunks = plan.StageChunks();
    Values* buffer = DynamicShared<Values>() + stage % 2 * plan.BufferChunks();
    WaitForCopies<0>();
    __syncthreads();
    if (!norm.weight) return buffer;
#pragma unroll 1
    for (int i = own_; i < chunks; i += threads_) {
      Values& values = buffer[token_ * chunks + Swizzled(token_, i)];
      const Floats<kPiece> x = Unpack(Values(values)),
                           gain = Load<kPiece>({buffer + plan.tokens * chunks, norm.weight.dtype},
                                               i * kPiece);
      squares += Dot(x, x);
      Store(reinterpret_cast<BFloat16*>(&values), x * (gain + Splat<kPiece>(norm.offset)));
    }
    __syncthreads();
    return buffer;
  }
};

JK_DEVICE Tile<BFloat16> HalfOf(const Values* rows, int half) {
  Tile<BFloat16> tile;
#pragma unroll
  for (int slot = 0; slot < kLaneRows; ++slot) {
    tile.pairs[slot] = rows[slot].words[2 * half];
    tile.pairs[slot + kLaneRows] = rows[slot].words[2 * half + 1];
  }
  return tile;
}

// Lane's runs of one step, times its chunks of x. `offsets` is where each token's first one lies.
template <typename F, bool kNarrow, int kTokenTiles>
JK_DEVICE void AddStep(Accumulator (&sums)[kTokenTiles][kRowTiles],
                       const StoredRun<F> (&runs)[kLaneLines], const Values* x,
                       const int (&offsets)[kTokenTiles * kLaneRows]) {
#pragma unroll
  for (int chunk = 0; chunk < kRunChunks; ++chunk) {
    Values weights[kLaneLines];
#pragma unroll
    for (int i = 0; i < kLaneLines; ++i) weights[i] = DecodeChunk(runs[i], chunk);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      Values tokens[kLaneRows];
#pragma unroll
      for (int slot = 0; slot < kLaneRows; ++slot)
        tokens[slot] = kNarrow && slot ? tokens[0] : x[offsets[t * kLaneRows + slot] ^ chunk];
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int half = i / kRowTiles, r = i % kRowTiles;
        Mma<BFloat16, kNarrow>(sums[t][r], HalfOf(weights + r * kLaneRows, half),
                               HalfOf(tokens, half));
      }
    }
  }
}

// Adds up the splits, whose sums are [splits, tokens, SumsWidth()], and finishes them.
JK_DEVICE void FinishSums(const ProductJob& job, const Plan& plan, const InputNorm& norm,
                          const ResultTile& tile, const float* squares, int token_squares) {
  const bool gated = bool(job.output.activation);
  const int pieces = plan.row_warps * (kWarpLines / kPiece) >> gated;
#pragma unroll 1
  for (int i = threadIdx.x; i < tile.rows * pieces; i += blockDim.x) {
    const int token = i / pieces, own = (i - token * pieces) * kPiece;
    const int64_t row = job.output.order.Row(tile.first_row + token);
    const float* from = DynamicShared<float>() + token * plan.SumsWidth() + (own << gated);
    Floats<kPiece> sums = Splat<kPiece>(0), up = sums;
#pragma unroll 4
    for (int split = 0; split < plan.splits; ++split, from += plan.tokens * plan.SumsWidth()) {
      sums = sums + Load<kPiece>(from);
      if (gated) up = up + Load<kPiece>(from + kPiece);
    }
    if (norm.weight) {
      float total = 0;
      for (int j = 0; j < token_squares; ++j) total += squares[token * token_squares + j];
      const float factor = rsqrtf(FastDivide(total, job.inputs) + norm.eps);
      sums = sums * factor, up = up * factor;
    }
    job.output.Emit(tile, row, own, sums, up);
  }
}

template <int kTokenTiles, bool kNarrow>
__global__ void __launch_bounds__(kMaxThreads, 1)
    FewTokensKernel(const ProductJob job, const Plan plan, const InputNorm norm) {
  AdmitNextKernel();
  if (!job.ReadsEarly()) AwaitEarlierKernels();
  Cursor cursor;
  ResultTile tile;
  if (!job.Find(blockIdx.x, cursor, tile) || tile.rows == 0) return;
  const int warp = threadIdx.x / kWarpSize, row_warp = warp / plan.splits;
  const int split = warp - row_warp * plan.splits, quarter = Lane() / kRowLaneBit % kStepRuns;

  const auto line = [&](int i) {
    return job.across.NearestLine(
        job.Across(tile), row_warp * kWarpLines + i / kLaneRows * kTile + TileRow(i % kLaneRows));
  };
  int lines[kLaneLines], offsets[kTokenTiles * kLaneRows];
#pragma unroll
  for (int i = 0; i < kLaneLines; ++i) lines[i] = line(i);
#pragma unroll
  for (int i = 0; i < kTokenTiles * kLaneRows; ++i) {
    const int token = Min(i / kLaneRows * kTile + TileRow(i % kLaneRows), tile.rows - 1);
    offsets[i] =
        token * plan.StageChunks() + Swizzled(token, split * kStepChunks + quarter * kRunChunks);
  }

  Input input(job, plan, tile);
  Accumulator sums[kTokenTiles][kRowTiles] = {};
  const QuantizedMatrix& matrix = job.across.quantized;
  VisitFormatOnDevice(matrix.qtype, [&](auto format) {
    using F = decltype(format);
    const auto first_run = [&](int round) { return (round * plan.splits + split) * kStepRuns; };
    StoredRun<F> next[kLaneLines], runs[kLaneLines];
    // Past the end it repeats the last run, for which x is zero.
    const auto read = [&](int round) {
      const uint32_t run = Min<uint32_t>(first_run(round) + quarter, matrix.runs - 1);
#pragma unroll
      for (int i = 0; i < kLaneLines; ++i) next[i].Read(matrix, lines[i], run);
    };
    // A round is read while the one before it is multiplied, if registers hold both.
    constexpr bool kHoldsTwo = 2 * kLaneLines * (F::kLowBits + F::kHighBits + 1 + F::kHasFactors) +
                                   kTokenTiles * kRowTiles * kLaneElements <=
                               72;
    read(0);
    AwaitEarlierKernels();
    input.Start(job, plan, norm, 0);
    const Values* x = nullptr;
#pragma unroll 1
    for (int round = 0, stage = 0; round < plan.rounds; ++round, x += plan.RoundChunks()) {
#pragma unroll
      for (int i = 0; i < kLaneLines; ++i) runs[i] = next[i];
      const bool is_last = round + 1 == plan.rounds;
      if (kHoldsTwo && !is_last) read(round + 1);
      if (round == stage * plan.stage_rounds) {
        x = input.Finish(plan, norm, stage++);
        if (stage * plan.stage_rounds < plan.rounds) input.Start(job, plan, norm, stage);
      }
      AddStep<F, kNarrow>(sums, runs, x, offsets);
      if (!kHoldsTwo && !is_last) read(round + 1);
    }
  });

  __shared__ float squares[kMaxThreads];
  const int lanes = Min(1 << plan.token_shift, kWarpSize);
  if (norm.weight) {
    const float total = WarpReduce(input.squares, Plus{}, lanes);
    if (Lane() % lanes == 0) squares[threadIdx.x / lanes] = total;
  }
  __syncthreads();
  float* own =
      DynamicShared<float>() + split * plan.tokens * plan.SumsWidth() + row_warp * kWarpLines;
#pragma unroll
  for (int i = 0; i < kTokenTiles * kRowTiles * kLaneElements; ++i) {
    const int e = i % kLaneElements, r = i / kLaneElements % kRowTiles,
              t = i / kLaneElements / kRowTiles;
    const int token = t * kTile + TileColumn(e);
    if (token < tile.rows)
      own[token * plan.SumsWidth() + r * kTile + TileRow(RowSlot(e))] = sums[t][r].x[e];
  }
  __syncthreads();
  FinishSums(job, plan, norm, tile, squares, (1 << plan.token_shift) / lanes);
}

// One block for each multiprocessor fetches x the fewest times. Where the groups' sizes decide how
// many tiles there are, smaller blocks share them out more evenly.
Plan MakePlan(const ProductJob& job, int tokens) {
  const int64_t shares = job.UsualRowTiles(tokens) * CeilDiv(job.outputs, kWarpLines);
  const int blocks_each = job.groups.starts ? 4 : 1;
  const int64_t units = Multiprocessors() * blocks_each;
  const int warps = kMaxWarps / blocks_each, steps = CeilDiv(job.inputs, kStepRuns * kRun);
  Plan plan{int(CeilDiv(shares, CeilDiv(shares, units * warps) * units)), 0, tokens};
  plan.row_warps = Min(plan.row_warps, CeilDiv(job.outputs, kWarpLines));
  plan.splits = Max(Min(warps / plan.row_warps, steps), 1);
  plan.rounds = steps, plan.stage_rounds = 1;
  const size_t room = MaxSharedBytes() - kMaxThreads * sizeof(float);
  while (plan.SharedBytes() > room) --(plan.splits > 1 ? plan.splits : plan.row_warps);
  plan.rounds = CeilDiv(steps, plan.splits), plan.splits = CeilDiv(steps, plan.rounds);
  // Warps wait for each other between stages, but a long one is slow to start.
  const int stage_bytes = (job.groups.starts ? 16 : 64) << 10;
  const int most = Max<int>(stage_bytes / (plan.BufferChunks() * sizeof(Values)), 1);
  plan.stage_rounds = CeilDiv(plan.rounds, CeilDiv(plan.rounds, most));
  if (plan.SharedBytes() > room) plan.stage_rounds = 1;
  while (tokens << (plan.token_shift + 1) <= plan.row_warps * plan.splits * kWarpSize)
    ++plan.token_shift;
  return plan;
}

}  // namespace

void FewTokensProduct(const Device& device, ProductJob job, const InputNorm& norm) {
  RequireAligned(job.down.dense.data, norm.weight.data);
  // Groups are uneven, so their tiles have room to spare.
  const int wanted = job.groups.starts
                         ? Min(job.groups.rows, Max(job.UsualRows() * 3 / 2, kTile / 2))
                         : job.UsualRows();
  const Plan plan = MakePlan(
      job, job.groups.starts && wanted > kTile ? kGpuFewTokens : Min(wanted, kGpuFewTokens));
  const unsigned blocks = job.SetTile(plan.tokens, plan.row_warps * kWarpLines);
  LaunchEarly(plan.tokens > kTile ? FewTokensKernel<2, false>
              : plan.tokens <= 8  ? FewTokensKernel<1, true>
                                  : FewTokensKernel<1, false>,
              {blocks, unsigned(plan.row_warps * plan.splits * kWarpSize), plan.SharedBytes()},
              device, job, plan, norm);
}

}  // namespace jk::gpu
