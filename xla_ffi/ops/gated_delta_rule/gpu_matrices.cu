// What gpu_scan.cu needs of each chunk that does not depend on the state. A block takes one chunk
// of one head, so these are all found at once.
#include "ops/gated_delta_rule/gpu.h"

namespace jk::gpu::delta {
namespace {

template <typename T>
struct Shared {
  using C = Chunking<T>;

  char q[C::Heads::kBytes], k[C::Heads::kBytes];
  Matrices<T> found;
  float diagonal[C::kTiles][kTile][kTile];
  Level levels[C::kTokens + 1];
  float betas[C::kTokens], q_factors[C::kTokens], k_factors[C::kTokens];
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
JK_DEVICE void FindMatrices(const DeltaArgs& args, Shared<T>& shared) {
  using C = Chunking<T>;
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
      const float decay = shared.levels[i].DecayFrom(shared.levels[j]);
      const float written = decay * shared.k_factors[j] * shared.betas[j];
      const float weight = kBackward ? decay * shared.q_factors[j] * shared.k_factors[i]
                                     : written * shared.q_factors[i];
      system.x[e] = j < i ? system.x[e] * written * shared.k_factors[i] : 0;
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
    const float in = shared.levels[i].DecayFrom({});
    const float out = shared.levels[C::kTokens].DecayFrom(shared.levels[i]);
    const float k_factor = kBackward ? shared.k_factors[i] : -shared.k_factors[i];
    shared.found.q_factors_in_state[i] = (kBackward ? out : in) * shared.q_factors[i];
    shared.found.k_reads[i] = in * k_factor,
    shared.found.k_writes[i] = -out * k_factor * shared.betas[i];
    if (i == 0) shared.found.decay = shared.levels[C::kTokens].DecayFrom({});
  }
}

template <typename T, Goal kGoal>
__global__ void __launch_bounds__(kThreads, kWarpSize == 32 && sizeof(T) == 2 ? 4 : 1)
    MatricesKernel(const DeltaArgs args, const Divisor heads, bool has_whole_chunks) {
  using C = Chunking<T>;
  constexpr bool kBackward = kGoal == Goal::kPulls;
  const int number = heads.Quotient(blockIdx.x), head = blockIdx.x - number * heads.value;
  const SpanPart part = FindPart<C::kTokens>(args.sequences, number);
  if (part.begin >= part.end || !IsScanned(args, part.span)) return;
  Shared<T>& shared = *DynamicShared<Shared<T>>();
  const typename C::Heads q{shared.q}, k{shared.k};
  const auto rows = [&](const void* from) {
    const int64_t at = args.KeyAt(part.span.first + part.begin, head / args.Group());
    return Block<const T>{static_cast<const T*>(from) + at, args.key_stride, part.end - part.begin,
                          args.key_dim, has_whole_chunks};
  };
  if (kGoal != Goal::kErrors) CopyRows<kBackward>(q, rows(args.q));
  CopyRows<kBackward>(k, rows(args.k));
  CommitCopies();
  if (threadIdx.x < kWarpSize) {
    ChunkGates<C::kTokens, kBackward> gates;
    gates.Read(args, part.span, head, part.begin), gates.Publish(shared.levels, shared.betas);
  }
  WaitForCopies<0>();
  __syncthreads();
  FindNorms(args, kGoal == Goal::kErrors ? k : q, k, shared.q_factors, shared.k_factors);
  __syncthreads();
  FindMatrices<T, kGoal>(args, shared);
  __syncthreads();
  Chunk* to = reinterpret_cast<Chunk*>(static_cast<Matrices<T>*>(args.matrices) + blockIdx.x);
  for (int i = threadIdx.x; i < Matrices<T>::ChunksFor(kGoal); i += kThreads) {
    to[i] = reinterpret_cast<const Chunk*>(&shared.found)[i];
  }
}

}  // namespace

void WriteMatrices(const Device& device, const DeltaArgs& args, Goal goal, bool has_whole_chunks) {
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
           has_whole_chunks);
  });
}

}  // namespace jk::gpu::delta
