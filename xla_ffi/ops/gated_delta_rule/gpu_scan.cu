// A block walks the chunks of one head. Each warp keeps 16 columns of the state in its
// accumulators, transposed, so warps exchange nothing but the two triangular matrices that all of
// them need.
//
// With a the decay from the incoming state and b that to the outgoing one, a chunk solves
//
//   x[i] = known[i] - the sum over j < i of D[i, j] (k[i] · k[j]) beta[j] x[j].
//
// Forward, x is the error, and known = v - a Sᵀk. Backward, tokens lie in reverse, S is the state's
// gradient, x is the pull, and known = a Sᵀk + the sum over j <= i of D (k[i] · q[j]) out_grad[j].
#include "ops/gated_delta_rule/gpu.h"

namespace jk::gpu::delta {
namespace {

template <typename T>
struct Plan {
  int columns;  // of the values, in a block
  int stages;   // With two, a chunk arrives while the one before it is multiplied.
  bool has_whole_chunks;
  Kept<T> kept;  // If present, it gets the results in place of `out`.
};

template <typename T>
struct Shared {
  using C = Chunking<T>;

  // Minus the system's matrix, with its diagonal tiles replaced by their inverses; and the weights
  // of the earlier tokens that meet queries.
  alignas(16) char system[C::Square::kBytes], mixing[C::Square::kBytes];
  float diagonal[C::kTiles][kTile][kTile];
  Level levels[C::kTokens + 1];
  float betas[C::kTokens], q_factors[C::kTokens], k_factors[C::kTokens];
  // By token: the factors of what q and k read from the state, and of what they write to it.
  alignas(8) float q_factors_in_state[C::kTokens], k_reads[C::kTokens], k_writes[C::kTokens];

  struct Stage {
    alignas(16) char q[C::Heads::kBytes], k[C::Heads::kBytes], v[C::Heads::kBytes];
  };
  // Stages follow, from a whole line of the banks on.
  JK_INLINE static constexpr int Bytes(int stages) {
    return CeilDiv(sizeof(Shared), 128) * 128 + stages * sizeof(Stage);
  }
  JK_DEVICE Stage& StageAt(int i) {
    return *reinterpret_cast<Stage*>(reinterpret_cast<char*>(this) + Bytes(i));
  }
};

// A lane finds one column of the inverse of (1 + lower).
template <typename T>
JK_DEVICE void InvertTile(Shared<T>& shared, int tile, Accumulator lower) {
  auto& matrix = shared.diagonal[tile];
  ForEach(lower, [&](float x, int r, int c) { matrix[r][c] = x; });
  SyncWarp();
  if (Lane() >= kTile) return;
  const typename Chunking<T>::Square to{shared.system};
  float x[kTile];
#pragma unroll
  for (int i = 0; i < kTile; ++i) {
    x[i] = i == Lane();
#pragma unroll
    for (int j = 0; j < i; ++j) x[i] -= matrix[i][j] * x[j];
    Store(to.At(tile * kTile + i, tile * kTile + Lane()), Splat<1>(x[i]));
  }
}

// The first warps take a diagonal tile each, and the others share out the rest.
template <typename T, bool kBackward>
JK_DEVICE void FindMatrices(const DeltaArgs& args, Shared<T>& shared,
                            typename Shared<T>::Stage& stage) {
  using C = Chunking<T>;
  const typename C::Heads q{stage.q}, k{stage.k};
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
      } else {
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
    StoreTile(typename C::Square{shared.mixing}, row, column, mixing);
    if (down == across) {
      InvertTile(shared, down, system);
    } else {
      ForEach(system, [](float& x, int, int) { x = -x; });
      StoreTile(typename C::Square{shared.system}, row, column, system);
    }
  }
  if (const int i = kThreads - 1 - threadIdx.x; i < C::kTokens) {
    const float in = shared.levels[i].DecayFrom({});
    const float out = shared.levels[C::kTokens].DecayFrom(shared.levels[i]);
    const float k_factor = kBackward ? shared.k_factors[i] : -shared.k_factors[i];
    shared.q_factors_in_state[i] = (kBackward ? out : in) * shared.q_factors[i];
    shared.k_reads[i] = in * k_factor, shared.k_writes[i] = -out * k_factor * shared.betas[i];
  }
}

JK_DEVICE Accumulator TimesColumns(Accumulator tile, const float* factors) {
#pragma unroll
  for (int e = 0; e < kLaneElements; e += 2) {
    const Floats<2> pair = Load<2>(factors + TileColumn(e));
    tile.x[e] *= pair[0], tile.x[e + 1] *= pair[1];
  }
  return tile;
}

// Stores a tile's transpose, with its rows reversed if asked, by a product with a permutation.
template <typename T>
JK_DEVICE void Keep(typename Kept<T>::Fragment* tiles, int index, const Tile<T>& tile,
                    bool reverses) {
  Accumulator permutation, result = {};
  ForEach(permutation, [&](float& x, int r, int c) { x = c == (reverses ? kTile - 1 - r : r); });
  Mma(result, ToTile<T>(permutation), tile);
  StorePacked(reinterpret_cast<T*>(tiles + index * kWarpSize + Lane()),
              Pack<T>(BitCast<Floats<kLaneElements>>(result)));
}

// One warp's part of a chunk. `column` is its first among the block's.
template <typename T, bool kBackward>
JK_DEVICE void Advance(const DeltaArgs& args, Accumulator (&state)[kDimTiles], Shared<T>& shared,
                       typename Shared<T>::Stage& stage, int column, Block<T> out,
                       typename Kept<T>::Fragment* kept) {
  using C = Chunking<T>;
  const typename C::Heads q{stage.q}, k{stage.k}, v{stage.v};
  const typename C::Square system{shared.system}, mixing{shared.mixing};
  const auto values = [&](int t) {
    return v.template Load<Side::kRightTransposed>(t * kTile, column);
  };
  const bool gives_out = !kBackward && !kept;

  Accumulator known[C::kTiles] = {}, results[C::kTiles] = {};
#pragma unroll
  for (int d = 0; d < kDimTiles; ++d) {
    if (d == kDimTiles / 2 && args.key_dim <= kDim / 2) break;
    const Tile<T> own = ToTile<T>(state[d]);
#pragma unroll
    for (int t = 0; t < C::kTiles; ++t)
      Mma(known[t], own, k.template Load<Side::kRight>(t * kTile, d * kTile));
    if (gives_out) {
#pragma unroll
      for (int t = 0; t < C::kTiles; ++t)
        Mma(results[t], q.template Load<Side::kLeft>(t * kTile, d * kTile), own);
    } else {
      Keep(kept, d, own, false);
    }
  }

  Tile<T> solved[C::kTiles], written[C::kTiles];
#pragma unroll
  for (int t = 0; t < C::kTiles; ++t) {
    Accumulator rest = TimesColumns(known[t], shared.k_reads + t * kTile), x = {};
    if constexpr (kBackward) {
#pragma unroll
      for (int j = 0; j <= t; ++j)
        Mma(rest, values(j), mixing.template Load<Side::kRight>(t * kTile, j * kTile));
    } else {
      const Accumulator own = ValuesOf(values(t));
#pragma unroll
      for (int e = 0; e < kLaneElements; ++e) rest.x[e] += own.x[e];
    }
#pragma unroll
    for (int j = 0; j < t; ++j)
      Mma(rest, solved[j], system.template Load<Side::kRight>(t * kTile, j * kTile));
    Mma(x, ToTile<T>(rest), system.template Load<Side::kRight>(t * kTile, t * kTile));
    solved[t] = ToTile<T>(x), written[t] = ToTile<T>(TimesColumns(x, shared.k_writes + t * kTile));
    if (gives_out) {
      ForEach(results[t],
              [&](float& y, int r, int) { y *= shared.q_factors_in_state[t * kTile + r]; });
#pragma unroll
      for (int j = 0; j <= t; ++j)
        Mma(results[t], mixing.template Load<Side::kLeft>(t * kTile, j * kTile), solved[j]);
      out.Write(t * kTile, column, results[t]);
    } else {
      Keep(kept, kDimTiles + (kBackward ? C::kTiles - 1 - t : t), solved[t], kBackward);
    }
  }

  const auto add = [&](const Tile<T>(&rows)[C::kTiles], typename C::Heads heads) {
#pragma unroll
    for (int d = 0; d < kDimTiles; ++d) {
      if (d == kDimTiles / 2 && args.key_dim <= kDim / 2) break;
#pragma unroll
      for (int t = 0; t < C::kTiles; ++t)
        Mma(state[d], rows[t], heads.template Load<Side::kRightTransposed>(t * kTile, d * kTile));
    }
  };
  const float decay = shared.levels[C::kTokens].DecayFrom({});
#pragma unroll
  for (Accumulator& tile : state) ForEach(tile, [&](float& x, int, int) { x *= decay; });
  add(written, k);
  if constexpr (kBackward) {
#pragma unroll
    for (int t = 0; t < C::kTiles; ++t)
      written[t] =
          ToTile<T>(TimesColumns(ValuesOf(values(t)), shared.q_factors_in_state + t * kTile));
    add(written, q);
  }
}

template <typename T, bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    ScanKernel(const DeltaArgs args, const Plan<T> plan) {
  using C = Chunking<T>;
  const int sequence = blockIdx.y + blockIdx.z * gridDim.y;
  if (sequence >= args.sequences.count) return;
  const Span span = FindSpan(args.sequences, sequence);
  if (!span.Runs() || (args.sequences.is_ragged && span.tokens == 1)) return;
  Shared<T>& shared = *DynamicShared<Shared<T>>();
  const int head = blockIdx.x % args.value_heads, warp = threadIdx.x / kWarpSize;
  const int first_column = blockIdx.x / args.value_heads * plan.columns;
  const int columns = Min(args.value_dim - first_column, plan.columns), column = warp * kTile;
  const int chunks = CeilDiv(span.tokens, C::kTokens);
  const auto chunk_at = [&](int step) { return kBackward ? chunks - 1 - step : step; };

  ChunkGates<C::kTokens, kBackward> gates;
  const auto fetch = [&](int step) {
    const int first = chunk_at(step) * C::kTokens;
    const auto copy = [&](char* to, const void* from, int64_t at, int64_t stride, int width) {
      CopyRows<kBackward>(typename C::Heads{to},
                          Block<const T>{static_cast<const T*>(from) + at, stride,
                                         span.tokens - first, width, plan.has_whole_chunks});
    };
    auto& stage = shared.StageAt(step & (plan.stages - 1));
    const int64_t key = args.KeyAt(span.first + first, head / args.Group());
    copy(stage.q, args.q, key, args.key_stride, args.key_dim);
    copy(stage.k, args.k, key, args.key_stride, args.key_dim);
    copy(stage.v, args.v, args.ValueAt(span.first + first, head) + first_column, args.value_stride,
         columns);
    CommitCopies();
    if (warp == kWarps - 1) gates.Read(args, span, head, first);
  };

  Accumulator state[kDimTiles] = {};
  const auto for_state = [&](auto visit) {
    const int64_t start = args.StateAt(span, head) + first_column + column;
#pragma unroll
    for (int d = 0; d < kDimTiles; ++d) {
      ForEach(state[d], [&](float& x, int r, int c) {
        if (column + r < columns && d * kTile + c < args.key_dim)
          visit(x, start + (d * kTile + c) * args.value_dim + r);
      });
    }
  };
  if (args.initial && span.Continues())
    for_state([&](float& x, int64_t at) { x = args.initial[at]; });

#pragma unroll 1
  for (int step = 1 - plan.stages; step < chunks; ++step) {
    if (plan.stages == 2) WaitForCopies<0>();
    __syncthreads();
    if (plan.stages == 2 && step >= 0 && warp == kWarps - 1)
      gates.Publish(shared.levels, shared.betas);
    if (step + plan.stages - 1 < chunks) fetch(step + plan.stages - 1);
    if (step < 0) continue;
    if (plan.stages == 1) {
      if (warp == kWarps - 1) gates.Publish(shared.levels, shared.betas);
      WaitForCopies<0>();
      __syncthreads();
    }
    auto& stage = shared.StageAt(step & (plan.stages - 1));
    FindNorms(args, typename C::Heads{stage.q}, typename C::Heads{stage.k}, shared.q_factors,
              shared.k_factors);
    __syncthreads();
    FindMatrices<T, kBackward>(args, shared, stage);
    __syncthreads();
    if (column >= columns) continue;
    const int first = chunk_at(step) * C::kTokens;
    Block<T> out = {nullptr, args.OutAt(1, 0), span.tokens - first, columns, plan.has_whole_chunks};
    typename Kept<T>::Fragment* kept = nullptr;
    if (plan.kept.data) {
      kept = plan.kept.At(args, span.state, head, chunk_at(step)) +
             (first_column + column) / kTile * Kept<T>::kTiles * kWarpSize;
    } else {
      out.data = static_cast<T*>(args.out) + args.OutAt(span.first + first, head) + first_column;
    }
    Advance<T, kBackward>(args, state, shared, stage, column, out, kept);
  }
  if (args.final) for_state([&](float x, int64_t at) { args.final[at] = x; });
}

template <typename T, bool kBackward>
void LaunchScan(const Device& device, const DeltaArgs& args, bool has_whole_chunks, Kept<T> kept) {
  static_assert(Shared<T>::Bytes(1) <= kPortableSharedBytes);
  Plan<T> plan{kDim, Shared<T>::Bytes(2) <= MaxSharedBytes() ? 2 : 1, has_whole_chunks, kept};
  // With few heads, more blocks each repeat the matrices, and take fewer columns. Of a ragged
  // batch, often only one sequence has many tokens.
  const int64_t heads =
      int64_t{args.sequences.is_ragged ? 1 : args.sequences.count} * args.value_heads;
  const int fewest = args.sequences.is_ragged ? kDim / 2 : kDim / 4;
  while (plan.columns > fewest &&
         heads * CeilDiv(args.value_dim, plan.columns / 2) <= Multiprocessors())
    plan.columns /= 2;
  constexpr int kMostDown = 1 << 15;
  const dim3 grid(Blocks(int64_t{args.value_heads} * CeilDiv(args.value_dim, plan.columns), 1),
                  Min(args.sequences.count, kMostDown), CeilDiv(args.sequences.count, kMostDown));
  Launch(ScanKernel<T, kBackward>, {grid, kThreads, size_t(Shared<T>::Bytes(plan.stages))}, device,
         args, plan);
}

}  // namespace

void Scan(const Device& device, const DeltaArgs& args) {
  VisitFloat(args.dtype, [&](auto type) {
    LaunchScan<decltype(type), false>(device, args, HasWholeChunks(args), {});
  });
}

void ScanForGradients(const Device& device, const DeltaBackwardArgs& args, bool has_whole_chunks) {
  DeltaArgs backward = args;
  backward.v = args.out_grad, backward.initial = args.final_grad,
  backward.final = args.initial_grad;
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    LaunchScan<T, false>(device, args, has_whole_chunks, KeptBy<T>(args, false));
    LaunchScan<T, true>(device, backward, has_whole_chunks, KeptBy<T>(args, true));
  });
}

}  // namespace jk::gpu::delta
