// Quantised weights times a few tokens. Weights go from memory to registers, and are decoded
// straight into the matrix instruction; only x passes through shared memory.
//
// A block's warps form a grid, in which they share out the weight's rows and, if those are too few
// to fill the GPU, the steps.
#include "gemm/few_tokens.h"
#include "gemm/product.h"
#include "gpu/reduce.h"

namespace jk::gpu {
namespace {

using namespace few_tokens;

constexpr int kMaxThreads = 512, kGroupedThreads = 128;

// A chunk's place in its token's part of a buffer. The gaps spare readers from bank conflicts.
JK_INLINE constexpr int Padded(int chunk) { return chunk + (chunk >> 3); }

struct Plan {
  int row_warps, splits;     // A round is one step for each split.
  int tokens;                // the most in a tile
  int rounds, stage_rounds;  // x comes to shared memory a stage at a time.

  JK_INLINE int RoundChunks() const { return splits * kStepChunks; }
  JK_INLINE int StageChunks() const { return stage_rounds * RoundChunks(); }
  JK_INLINE int TokenPitch() const { return Padded(StageChunks()) | 2; }
  // A stage of each token, and then of the norm's weight, which may be twice as wide.
  JK_INLINE int BufferChunks() const { return (tokens + 2) * TokenPitch(); }
  JK_INLINE int SumsWidth() const { return row_warps * kWarpLines + kPiece; }
  size_t SharedBytes() const {
    return Max((stage_rounds < rounds ? 2 : 1) * BufferChunks() * sizeof(Values),
               splits * tokens * SumsWidth() * sizeof(float));
  }
};

// One thread's share of bringing x to shared memory.
class Input {
  const Values* row_;
  int place_, own_, threads_;

 public:
  float squares = 0;

  // 2^this threads fetch each token.
  JK_DEVICE static int Shift(int tokens) {
    int shift = 0;
    while (tokens << (shift + 1) <= blockDim.x) ++shift;
    return shift;
  }

  JK_DEVICE Input(const ProductJob& job, const Plan& plan, const ResultTile& tile) {
    const int shift = Shift(tile.rows), token = threadIdx.x >> shift;
    place_ = token * plan.TokenPitch(), threads_ = 1 << shift;
    own_ = token < tile.rows ? threadIdx.x & (threads_ - 1) : INT32_MAX;
    row_ = static_cast<const Values*>(job.down.dense.data) +
           int64_t{job.down.NearestLine(job.Down(tile), token)} * (job.inputs / kPiece);
  }

  JK_DEVICE int Threads() const { return threads_; }

  JK_DEVICE void Start(const ProductJob& job, const Plan& plan, const InputNorm& norm,
                       int stage) const {
    const int chunks = plan.StageChunks(), first = stage * chunks,
              count = job.inputs / kPiece - first;
    Values* buffer = DynamicShared<Values>() + stage % 2 * plan.BufferChunks();
    const auto copy = [&](Values* to, const Values* from, int i, int shift) {
      const bool is_inside = i < count << shift;
      CopyChunkAsync(to, from + uint32_t(is_inside ? (first << shift) + i : 0),
                     is_inside ? kChunkBytes : 0);
    };
#pragma unroll 1
    for (int i = own_; i < chunks; i += threads_) copy(buffer + place_ + Padded(i), row_, i, 0);
    const int shift = norm.weight.dtype == DType::kFloat32;
#pragma unroll 1
    for (int i = threadIdx.x; norm.weight && i < chunks << shift; i += blockDim.x) {
      copy(buffer + plan.tokens * plan.TokenPitch() + i,
           static_cast<const Values*>(norm.weight.data), i, shift);
    }
    CommitCopies();
  }

  // Multiplies by the norm's weight. Its divisor waits for the end.
  JK_DEVICE int Finish(const Plan& plan, const InputNorm& norm, int stage) {
    const int start = stage % 2 * plan.BufferChunks();
    Values* buffer = DynamicShared<Values>() + start;
    WaitForCopies<0>();
    __syncthreads();
    if (!norm.weight) return start;
    const AnyFloats gains{buffer + plan.tokens * plan.TokenPitch(), norm.weight.dtype};
#pragma unroll 1
    for (int i = own_; i < plan.StageChunks(); i += threads_) {
      Values& values = buffer[place_ + Padded(i)];
      const Floats<kPiece> x = Unpack(Values(values)), gain = Load<kPiece>(gains, i * kPiece);
      squares += Dot(x, x);
      Store(reinterpret_cast<BFloat16*>(&values), x * (gain + Splat<kPiece>(norm.offset)));
    }
    __syncthreads();
    return start;
  }
};

// Adds up the splits, whose sums are [splits, tokens, SumsWidth()], and finishes them.
JK_DEVICE void FinishSums(const ProductJob& job, const Plan& plan, const InputNorm& norm,
                          const ResultTile& tile, const float* squares, int token_squares,
                          float factor) {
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
    sums = sums * factor, up = up * factor;
    if (norm.weight) {
      float total = 0;
      for (int j = 0; j < token_squares; ++j) total += squares[token * token_squares + j];
      const float inverse = rsqrtf(FastDivide(total, job.inputs) + norm.eps);
      sums = sums * inverse, up = up * inverse;
    }
    job.output.Emit(tile, row, own, sums, up);
  }
}

// With many tokens, a warp needs more registers.
constexpr int MostThreads(int sets) { return sets > 2 ? kMaxThreads * 3 / 4 : kMaxThreads; }

// One for each format: a kernel that held them all would wait longer for its instructions.
template <typename F, int kSets>
__global__ void __launch_bounds__(MostThreads(kSets), 1)
    FewTokensKernel(const ProductJob job, const Plan plan, const InputNorm norm) {
  AdmitNextKernel();
  if (!job.ReadsEarly()) AwaitEarlierKernels();
  __shared__ ResultTile tile;  // Registers are too few to keep it.
  if (threadIdx.x < kWarpSize) {
    Cursor cursor;
    ResultTile found;
    if (!job.Find(blockIdx.x, cursor, found)) found.rows = 0;
    if (threadIdx.x == 0) tile = found;
  }
  __syncthreads();
  if (tile.rows == 0) return;
  const int warp = Shuffle<int>(threadIdx.x / kWarpSize, 0), row_warp = warp / plan.splits;
  const int split = warp - row_warp * plan.splits;
  const int first_run = split * kStepRuns + Lane() / kRowLaneBit % kStepRuns;

  uint32_t lines[kLaneLines];
#pragma unroll
  for (int i = 0; i < kLaneLines; ++i) {
    const int own = row_warp * kWarpLines + i / kLaneRows * kTile + TileRow(i % kLaneRows);
    lines[i] = job.Across(tile).first_line + job.across.NearestOffset(job.Across(tile), own);
  }
  const QuantizedMatrix& matrix = job.across.quantized;
  RunColumn<F, kLaneLines> column(matrix, lines);  // Past the end it meets zeros in x.
  StoredRun<F> runs[kLaneLines], next[kLaneLines];
  int step = split;
  const auto read = [&](int further) {
    // Two steps of half-byte codes share each line of the cache.
    column.Read(matrix, further, next, step % 2 == 1);
  };
  read(first_run);
  Input input(job, plan, tile);
  AwaitEarlierKernels();
  input.Start(job, plan, norm, 0);

  int offsets[kSets];
#pragma unroll
  for (int i = 0; i < kSets; ++i) {
    const int token = Min(i * kSetTokens + TileRow(0), tile.rows - 1);
    offsets[i] = token * plan.TokenPitch() + Padded(first_run * kRunChunks);
  }
  // A round is read while the one before it is multiplied, if there are registers for the runs of
  // both and for the sums, in what the rest leaves of those that the launch bounds allow.
  constexpr bool kHoldsTwo = 2 * kLaneLines * (F::kLowBits + F::kHighBits + F::kRunGroups) +
                                 kSets * (kRowTiles + F::kHasMinimum) * 4 <=
                             (kSets > 2 ? 112 : 88);
  Sums<F, kSets> sums;
#pragma unroll 1
  for (int left = plan.rounds, stage = 0; left > 0;) {
    int x = input.Finish(plan, norm, stage++);
    const int after = Max(left - plan.stage_rounds, 0);
    if (after > 0) input.Start(job, plan, norm, stage);
#pragma unroll 1
    do {
      DecoderOf<F> decoders[kLaneLines][F::kRunGroups];
#pragma unroll
      for (int i = 0; i < kLaneLines * F::kRunGroups; ++i) {
        const int line = i / F::kRunGroups, part = i % F::kRunGroups;
        decoders[line][part] = DecoderOf<F>(next[line].header.Scale(part));
        runs[line] = next[line];
      }
      --left, step += plan.splits;
      if (kHoldsTwo && left > 0) read(plan.splits * kStepRuns);
      sums.AddStep(runs, decoders, DynamicShared<Values>() + x, offsets);
      if (!kHoldsTwo && left > 0) read(plan.splits * kStepRuns);
      x += Padded(plan.RoundChunks());
    } while (left > after);
  }

  __shared__ float squares[kMaxThreads];
  const int lanes = Min(input.Threads(), kWarpSize);
  if (norm.weight) {
    const float total = WarpReduce(input.squares, Plus{}, lanes);
    if (Lane() % lanes == 0) squares[threadIdx.x / lanes] = total;
  }
  __syncthreads();
  sums.Store(
      DynamicShared<float>() + split * plan.tokens * plan.SumsWidth() + row_warp * kWarpLines,
      plan.SumsWidth(), tile.rows);
  __syncthreads();
  FinishSums(job, plan, norm, tile, squares, input.Threads() / lanes, sums.kFactor);
}

// One block for each multiprocessor fetches x the fewest times. Where the groups' sizes decide how
// many tiles there are, smaller blocks share them out more evenly.
Plan MakePlan(const ProductJob& job, int tokens, int threads) {
  const int64_t shares = job.UsualRowTiles(tokens) * CeilDiv(job.outputs, kWarpLines);
  const int blocks_each = job.groups.starts ? threads / kGroupedThreads : 1;
  const int64_t units = Multiprocessors() * blocks_each;
  const int warps = threads / kWarpSize / blocks_each,
            steps = CeilDiv(job.inputs, kStepRuns * kRun);
  Plan plan{int(CeilDiv(shares, CeilDiv(shares, units * warps) * units)), 0, tokens};
  plan.row_warps = Min(plan.row_warps, CeilDiv(job.outputs, kWarpLines));
  plan.splits = Max(Min(warps / plan.row_warps, steps), 1);
  plan.rounds = steps, plan.stage_rounds = 1;
  const size_t room = MaxSharedBytes() - kMaxThreads * sizeof(float) - 2 * sizeof(ResultTile);
  while (plan.SharedBytes() > room) --(plan.splits > 1 ? plan.splits : plan.row_warps);
  plan.rounds = CeilDiv(steps, plan.splits), plan.splits = CeilDiv(steps, plan.rounds);
  // Warps wait for each other between stages, but a long one is slow to start.
  const int stage_bytes = (job.groups.starts ? 16 : 64) << 10;
  const int most = Max<int>(stage_bytes / (plan.BufferChunks() * sizeof(Values)), 1);
  plan.stage_rounds = CeilDiv(plan.rounds, CeilDiv(plan.rounds, most));
  if (plan.SharedBytes() > room) plan.stage_rounds = 1;
  return plan;
}

template <int kSets>
void LaunchSets(const Device& device, ProductJob job, const InputNorm& norm, int tokens) {
  const Plan plan =
      MakePlan(job, job.groups.starts ? kSets * kSetTokens : tokens, MostThreads(kSets));
  const unsigned blocks = job.SetTile(plan.tokens, plan.row_warps * kWarpLines);
  VisitFormat(job.across.quantized.qtype, [&](auto format) {
    LaunchEarly(FewTokensKernel<decltype(format), kSets>,
                {blocks, unsigned(plan.row_warps * plan.splits * kWarpSize), plan.SharedBytes()},
                device, job, plan, norm);
  });
}

}  // namespace

void FewTokensProduct(const Device& device, ProductJob job, const InputNorm& norm) {
  RequireAligned(job.down.dense.data, norm.weight.data);
  // Groups are uneven, so their tiles have room to spare.
  const int tokens =
      job.groups.starts ? Min(job.groups.rows, job.UsualRows() * 3 / 2) : job.UsualRows();
  if (tokens <= kSetTokens) return LaunchSets<1>(device, job, norm, tokens);
  if (tokens <= 2 * kSetTokens) return LaunchSets<2>(device, job, norm, tokens);
  LaunchSets<kGpuFewTokens / kSetTokens>(device, job, norm, Min(tokens, kGpuFewTokens));
}

}  // namespace jk::gpu
