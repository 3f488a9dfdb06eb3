// What gpu_scan.cu needs of each chunk that does not depend on the state. A block takes one chunk
// of one head, so these are all found at once.
#include "ops/gated_delta_rule/gpu.h"

namespace jk::gpu::delta {
namespace {

// The whole block finds the factors of q and of k.
template <typename T, int kRows>
JK_DEVICE void FindNorms(const DeltaArgs& args, SharedMatrix<T, kRows, kDim> q,
                         SharedMatrix<T, kRows, kDim> k, float* q_factors, float* k_factors) {
  constexpr int kLanesPerRow = kThreads / (2 * kRows), kRun = kChunkBytes / sizeof(T);
  const int row = threadIdx.x / kLanesPerRow % kRows, own = threadIdx.x % kLanesPerRow;
  const bool is_key = threadIdx.x >= kThreads / 2;
  float r = 1;
  if (args.normalizes) {
    const SharedMatrix<T, kRows, kDim> from{is_key ? k.data : q.data};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kDim / kLanesPerRow; i += kRun) {
      const Floats<kRun> x = Load<kRun>(from.At(row, own * (kDim / kLanesPerRow) + i));
      squares += Dot(x, x);
    }
    r = rsqrtf(WarpReduce(squares, Plus{}, kLanesPerRow) + kDeltaNormEpsilon);
  }
  if (own == 0) (is_key ? k_factors : q_factors)[row] = is_key ? r : r * args.scale;
}

// One warp's copy of a chunk's gates. A lane has neighbouring tokens, in the order of the scan.
template <int kTokens, bool kReversed>
class ChunkGates {
  static constexpr int kEach = CeilDiv(kTokens, kWarpSize);
  static constexpr float kLowest = -128;  // whose exponential is 0
  Gates gates_[kEach];

 public:
  JK_DEVICE void Read(const DeltaArgs& args, const Span& span, int head, int first) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int place = Lane() * kEach + i, t = first + (kReversed ? kTokens - 1 - place : place);
      gates_[i] = {0, 0};
      if (place >= kTokens || t >= span.tokens) continue;
      gates_[i] = args.GatesAt(span.first + t, head);
      if (args.sequences.Restarts(span, t)) gates_[i].g = kLowest;
    }
  }

  // A token's own decay comes before it in time, and so after it in a reversed scan.
  JK_DEVICE void Publish(Level (&levels)[kTokens + 1], float (&betas)[kTokens]) const {
    Floats<2> own[kEach], through = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float g = gates_[i].g < kLowest ? kLowest : gates_[i].g;
      const float coarse = rintf(g * 256) * (1.0f / 256);  // Their sums are exact.
      own[i] = {{coarse, g - coarse}}, through = through + own[i];
    }
    Floats<2> level = {};
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int lane = Max(Lane() - distance, 0);
      const Floats<2> before = {{Shuffle(through[0], lane), Shuffle(through[1], lane)}};
      if (Lane() >= distance) through = through + before, level = level + before;
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int place = Lane() * kEach + i;
      if (place >= kTokens) break;
      const Floats<2> after = level + own[i], at = kReversed ? level : after;
      levels[place] = {at[0], at[1]}, betas[place] = gates_[i].beta, level = after;
      if (place == kTokens - 1) levels[kTokens] = {after[0], after[1]};
    }
  }
};

template <typename T>
struct Shared {
  using C = Chunking<T>;

  char q[C::Heads::kBytes], k[C::Heads::kBytes];
  Matrices<T> found;  // with its token factors in the scan's order
  float diagonal[C::kTiles][kTile][kTile];
};

// A lane finds one column of the inverse of (1 + lower).
template <typename T>
JK_DEVICE void InvertTile(Shared<T>& shared, int tile, Accumulator lower) {
  auto& matrix = shared.diagonal[tile];
  ForEach(lower, [&](float x, int r, int c) { matrix[r][c] = x; });
  SyncWarp();
  if (Lane() >= kTile) return;
  const auto to = shared.found.system.At(tile, tile);
  float x[kTile];
#pragma unroll
  for (int i = 0; i < kTile; ++i) {
    x[i] = i == Lane();
#pragma unroll
    for (int j = 0; j < i; ++j) x[i] -= matrix[i][j] * x[j];
    Store(to.At(i, Lane()), Splat<1>(x[i]));
  }
}

// The first warps take a diagonal tile each, and the others share out the rest.
template <typename T, Goal kGoal>
JK_DEVICE void FindMatrices(const DeltaArgs& args, Shared<T>& shared, Matrices<T>& stored) {
  using C = Chunking<T>;
  const auto& factors = shared.found.token_factors;
  constexpr bool kBackward = kGoal == Goal::kPulls;
  const typename C::Heads q{shared.q}, k{shared.k};
  constexpr int kPairs = C::kTiles * (C::kTiles + 1) / 2;
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll 1
  for (int pair = warp; pair < kPairs; pair += warp < C::kTiles ? kPairs : kWarps - C::kTiles) {
    int down = pair, across = pair;
    if (pair >= C::kTiles) {
      for (down = 1, across = pair - C::kTiles; across >= down; ++down) across -= down;
    }
    const int row = down * kTile, column = across * kTile;
    Accumulator system = {}, mixing = {};
#pragma unroll(sizeof(T) == 2 ? kDimTiles : 1)
    for (int d = 0; d < kDim; d += kTile) {
      if (d == kDim / 2 && args.key_dim <= d) break;
      const Tile<T> own = k.template Load<Side::kLeft>(row, d);
      const Tile<T> other = k.template Load<Side::kRight>(column, d);
      Mma(system, own, other);
      if constexpr (kBackward) {
        Mma(mixing, own, q.template Load<Side::kRight>(column, d));
      } else if constexpr (kGoal == Goal::kOut) {
        Mma(mixing, q.template Load<Side::kLeft>(row, d), other);
      }
    }
#pragma unroll
    for (int e = 0; e < kLaneElements; ++e) {
      const int i = row + TileRow(RowSlot(e)), j = column + TileColumn(e);
      const float decay = factors.levels[i].DecayFrom(factors.levels[j]);
      const float written = decay * factors.k_factors[j] * factors.betas[j];
      const float weight = kBackward ? decay * factors.q_factors[j] * factors.k_factors[i]
                                     : written * factors.q_factors[i];
      system.x[e] = j < i ? system.x[e] * written * factors.k_factors[i] : 0;
      mixing.x[e] = j <= i ? mixing.x[e] * weight : 0;
    }
    if (kGoal != Goal::kErrors) StoreTile(shared.found.mixing.At(down, across), 0, 0, mixing);
    if (down == across) {
      InvertTile(shared, down, system);
    } else {
      ForEach(system, [](float& x, int, int) { x = -x; });
      StoreTile(shared.found.system.At(down, across), 0, 0, system);
    }
  }
  if (const int i = kThreads - 1 - threadIdx.x; i < C::kTokens) {
    const float in = factors.levels[i].DecayFrom({});
    const float out = factors.levels[C::kTokens].DecayFrom(factors.levels[i]);
    const float k_factor = kBackward ? factors.k_factors[i] : -factors.k_factors[i];
    shared.found.q_factors_in_state[i] = (kBackward ? out : in) * factors.q_factors[i];
    shared.found.k_reads[i] = in * k_factor,
    shared.found.k_writes[i] = -out * k_factor * factors.betas[i];
    const Level whole = factors.levels[C::kTokens], later = factors.levels[i];
    if (i == 0) shared.found.decay = whole.DecayFrom({});
    if constexpr (kBackward) {
      auto& to = stored.token_factors;  // in the order of time
      const int t = C::kTokens - 1 - i;
      to.levels[t] = {whole.coarse - later.coarse, whole.fine - later.fine};
      to.betas[t] = factors.betas[i];
      to.q_factors[t] = factors.q_factors[i], to.k_factors[t] = factors.k_factors[i];
      if (i == 0) to.levels[C::kTokens] = whole;
    }
  }
}

template <typename T, Goal kGoal>
__global__ void __launch_bounds__(kThreads, kWarpSize == 32 && sizeof(T) == 2 ? 4 : 1)
    MatricesKernel(const DeltaArgs args, const Divisor heads, bool has_aligned_rows) {
  using C = Chunking<T>;
  constexpr bool kBackward = kGoal == Goal::kPulls;
  const int number = heads.Quotient(blockIdx.x), head = blockIdx.x - number * heads.value;
  const SpanPart part = FindPart<C::kTokens>(args.sequences, number);
  if (part.begin >= part.end || !IsScanned(args, part.span)) return;
  Shared<T>& shared = *DynamicShared<Shared<T>>();
  auto& factors = shared.found.token_factors;
  const typename C::Heads q{shared.q}, k{shared.k};
  const auto rows = [&](const void* from) {
    const int64_t at = args.KeyAt(part.span.first + part.begin, head / args.Group());
    return Block<const T>{static_cast<const T*>(from) + at, args.key_stride, part.end - part.begin,
                          args.key_dim, has_aligned_rows};
  };
  if (kGoal != Goal::kErrors) CopyRows<kBackward>(q, rows(args.q));
  CopyRows<kBackward>(k, rows(args.k));
  CommitCopies();
  if (threadIdx.x < kWarpSize) {
    ChunkGates<C::kTokens, kBackward> gates;
    gates.Read(args, part.span, head, part.begin), gates.Publish(factors.levels, factors.betas);
  }
  WaitForCopies<0>();
  __syncthreads();
  FindNorms(args, kGoal == Goal::kErrors ? k : q, k, factors.q_factors, factors.k_factors);
  __syncthreads();
  Matrices<T>& stored = static_cast<Matrices<T>*>(args.matrices)[blockIdx.x];
  FindMatrices<T, kGoal>(args, shared, stored);
  __syncthreads();
  Chunk* to = reinterpret_cast<Chunk*>(&stored);
  for (int i = threadIdx.x; i < Matrices<T>::CopiesFor(kGoal); i += kThreads) {
    to[i] = reinterpret_cast<const Chunk*>(&shared.found)[i];
  }
}

}  // namespace

void WriteMatrices(const Device& device, const DeltaArgs& args, Goal goal, bool has_aligned_rows) {
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    const unsigned blocks =
        Blocks(PartNumbers(args.sequences, Chunking<T>::kTokens) * args.value_heads, 1);
    Require(blocks * sizeof(Matrices<T>) <= args.matrix_bytes && Aligned(args.matrices),
            "scratch for the matrices is too small");
    Launch(goal == Goal::kOut      ? MatricesKernel<T, Goal::kOut>
           : goal == Goal::kErrors ? MatricesKernel<T, Goal::kErrors>
                                   : MatricesKernel<T, Goal::kPulls>,
           {blocks, kThreads, sizeof(Shared<T>)}, device, args, Divisor(args.value_heads),
           has_aligned_rows);
  });
}

}  // namespace jk::gpu::delta
