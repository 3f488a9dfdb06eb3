// A block walks the chunks of one head. Each warp keeps 16 columns of the state in its
// accumulators, transposed, so warps exchange nothing.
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
  bool has_aligned_rows;
  Kept<T> kept;
};

template <typename T>
struct Stage {
  char q[Chunking<T>::Heads::kBytes], k[sizeof(q)], v[sizeof(q)];
  Matrices<T> matrices;
};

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
template <typename T, Goal kGoal>
JK_DEVICE void Advance(const DeltaArgs& args, Accumulator (&state)[kDimTiles], Stage<T>& stage,
                       int column, Block<T> out, typename Kept<T>::Fragment* kept) {
  constexpr bool kBackward = kGoal == Goal::kPulls;
  Matrices<T>& shared = stage.matrices;
  using C = Chunking<T>;
  const typename C::Heads q{stage.q}, k{stage.k}, v{stage.v};
  auto &system = shared.system, &mixing = shared.mixing;
  const auto values = [&](int t) {
    return v.template Load<Side::kRightTransposed>(t * kTile, column);
  };

  Accumulator known[C::kTiles] = {}, results[C::kTiles] = {};
#pragma unroll
  for (int d = 0; d < kDimTiles; ++d) {
    if (d == kDimTiles / 2 && args.key_dim <= kDim / 2) break;
    const Tile<T> own = ToTile<T>(state[d]);
#pragma unroll
    for (int t = 0; t < C::kTiles; ++t)
      Mma(known[t], own, k.template Load<Side::kRight>(t * kTile, d * kTile));
    if constexpr (kGoal == Goal::kOut) {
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
      for (int j = 0; j <= t; ++j) Mma(rest, values(j), mixing.template Load<Side::kRight>(t, j));
    } else {
      const Accumulator own = ValuesOf(values(t));
#pragma unroll
      for (int e = 0; e < kLaneElements; ++e) rest.x[e] += own.x[e];
    }
#pragma unroll
    for (int j = 0; j < t; ++j) Mma(rest, solved[j], system.template Load<Side::kRight>(t, j));
    Mma(x, ToTile<T>(rest), system.template Load<Side::kRight>(t, t));
    solved[t] = ToTile<T>(x), written[t] = ToTile<T>(TimesColumns(x, shared.k_writes + t * kTile));
    if constexpr (kGoal == Goal::kOut) {
      ForEach(results[t],
              [&](float& y, int r, int) { y *= shared.q_factors_in_state[t * kTile + r]; });
#pragma unroll
      for (int j = 0; j <= t; ++j)
        Mma(results[t], mixing.template Load<Side::kLeft>(t, j), solved[j]);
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
  const float decay = shared.decay;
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

template <typename T, Goal kGoal>
__global__ void __launch_bounds__(kThreads, 1)
    ScanKernel(const DeltaArgs args, const Plan<T> plan) {
  using C = Chunking<T>;
  constexpr bool kBackward = kGoal == Goal::kPulls;
  const int sequence = blockIdx.y + blockIdx.z * gridDim.y;
  if (sequence >= args.sequences.count) return;
  const Span span = FindSpan(args.sequences, sequence);
  if (!IsScanned(args, span)) return;
  const auto stage_at = [&](int step) -> Stage<T>& {
    return DynamicShared<Stage<T>>()[step & (plan.stages - 1)];
  };
  const int head = blockIdx.x % args.value_heads, warp = threadIdx.x / kWarpSize;
  const int first_column = blockIdx.x / args.value_heads * plan.columns;
  const int columns = Min(args.value_dim - first_column, plan.columns), column = warp * kTile;
  const int chunks = CeilDiv(span.tokens, C::kTokens);
  const auto chunk_at = [&](int step) { return kBackward ? chunks - 1 - step : step; };

  const Matrices<T>* matrices = FirstMatrices<T>(args, span, sequence, head);
  const auto fetch = [&](int step) {
    const int first = chunk_at(step) * C::kTokens;
    const auto copy = [&](char* to, const void* from, int64_t at, int64_t stride, int width) {
      CopyRows<kBackward>(typename C::Heads{to},
                          Block<const T>{static_cast<const T*>(from) + at, stride,
                                         span.tokens - first, width, plan.has_aligned_rows});
    };
    Stage<T>& stage = stage_at(step);
    const int64_t key = args.KeyAt(span.first + first, head / args.Group());
    if (kGoal != Goal::kErrors) copy(stage.q, args.q, key, args.key_stride, args.key_dim);
    copy(stage.k, args.k, key, args.key_stride, args.key_dim);
    copy(stage.v, args.v, args.ValueAt(span.first + first, head) + first_column, args.value_stride,
         columns);
    const Chunk* from =
        reinterpret_cast<const Chunk*>(matrices + int64_t{chunk_at(step)} * args.value_heads);
    constexpr int kCopies = Matrices<T>::CopiesFor(kGoal);
#pragma unroll
    for (int i = 0; i < kCopies; i += kThreads) {
      if (const int own = i + threadIdx.x; own < kCopies)
        CopyChunkAsync(reinterpret_cast<Chunk*>(&stage.matrices) + own, from + own, kChunkBytes);
    }
    CommitCopies();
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
    if (step + plan.stages - 1 < chunks) fetch(step + plan.stages - 1);
    if (step < 0) continue;
    if (plan.stages == 1) WaitForCopies<0>(), __syncthreads();
    if (column >= columns) continue;
    const int first = chunk_at(step) * C::kTokens;
    Block<T> out = {nullptr, args.OutAt(1, 0), span.tokens - first, columns, plan.has_aligned_rows};
    typename Kept<T>::Fragment* kept = nullptr;
    if constexpr (kGoal != Goal::kOut) {
      kept = plan.kept.At(args, span.state, head, chunk_at(step)) +
             (first_column + column) / kTile * Kept<T>::kTiles * kWarpSize;
    } else {
      out.data = static_cast<T*>(args.out) + args.OutAt(span.first + first, head) + first_column;
    }
    Advance<T, kGoal>(args, state, stage_at(step), column, out, kept);
  }
  if (args.final) for_state([&](float x, int64_t at) { args.final[at] = x; });
}

template <typename T, Goal kGoal>
void LaunchScan(const Device& device, const DeltaArgs& args, bool has_aligned_rows, Kept<T> kept) {
  static_assert(sizeof(Stage<T>) <= kPortableSharedBytes);
  WriteMatrices(device, args, kGoal, has_aligned_rows);
  Plan<T> plan{kDim, 2 * sizeof(Stage<T>) <= MaxSharedBytes() ? 2 : 1, has_aligned_rows, kept};
  // With few heads, more blocks each take fewer columns. Of a ragged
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
  Launch(ScanKernel<T, kGoal>, {grid, kThreads, plan.stages * sizeof(Stage<T>)}, device, args,
         plan);
}

}  // namespace

void Scan(const Device& device, const DeltaArgs& args) {
  VisitFloat(args.dtype, [&](auto type) {
    LaunchScan<decltype(type), Goal::kOut>(device, args, HasAlignedRows(args), {});
  });
}

void ScanForGradients(const Device& device, const DeltaBackwardArgs& args, bool has_aligned_rows) {
  DeltaArgs backward = args;
  backward.v = args.out_grad, backward.initial = args.final_grad,
  backward.final = args.initial_grad;
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    LaunchScan<T, Goal::kErrors>(device, args, has_aligned_rows, KeptBy<T>(args, false));
    LaunchScan<T, Goal::kPulls>(device, backward, has_aligned_rows, KeptBy<T>(args, true));
  });
}

}  // namespace jk::gpu::delta
