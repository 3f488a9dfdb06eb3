// The scans leave each chunk its state S, the gradient dS of the state after it, and each token's
// error E and pull W. The rest is independent from chunk to chunk. With a and b as in gpu_scan.cu,
//
//   A[i, j] = D[i, j] beta[j] (out_grad[i] · E[j]),  j <= i
//   M[i, j] = -D[i, j] beta[i] beta[j] (W[i] · E[j]),  j < i
//
//   dq = a S out_grad + A k
//   dk = (-a beta S W + M k) + (b beta dS E + Aᵀq + Mᵀk),
//
// whose two halves are those of reading the state and of writing it. A block takes one key head of
// a chunk, and a warp 16 of its tokens and a slice of the head.
#include "ops/gated_delta_rule/gpu.h"

namespace jk {
namespace gpu::delta {
namespace {

template <typename T>
struct Shared {
  using C = Chunking<T>;
  static constexpr int kSlices = kWarps / C::kTiles;

  alignas(16) char q[C::Heads::kBytes], k[C::Heads::kBytes];
  char a[C::Square::kBytes], m[C::Square::kBytes];
  TokenFactors<C::kTokens> factors;
  // A token's share in the gradient of each later g, and of its own and each earlier one.
  float to_later[C::kTokens][kSlices], to_earlier[C::kTokens][kSlices], overlaps[kWarps];

  // What both scans kept of 16 value columns, and those columns of out_grad.
  struct Stage {
    typename Kept<T>::Fragment kept[2][Kept<T>::kTiles * kWarpSize];
    char out_grad[C::kTokens * kTile * sizeof(T)];
  };
  // Stages follow, from a whole line of the banks on.
  JK_INLINE static constexpr int Bytes(int stages) {
    return CeilDiv(sizeof(Shared), 128) * 128 + stages * sizeof(Stage);
  }
  JK_DEVICE Stage& StageAt(int i) {
    return *reinterpret_cast<Stage*>(reinterpret_cast<char*>(this) + Bytes(i));
  }
};

// As many as the smallest shared memory holds.
template <typename T>
constexpr int kStagesOf =
    (kPortableSharedBytes - Shared<T>::Bytes(0)) / sizeof(typename Shared<T>::Stage);

// The whole block starts to copy one head's stages, in order.
template <typename T>
class StageReader {
  static constexpr int kTokens = Chunking<T>::kTokens;
  static constexpr int kCopies = sizeof(Shared<T>::Stage::kept[0]) / kChunkBytes;
  const Chunk *forward_, *backward_;
  Block<const T> out_grad_;

 public:
  using Columns = SharedMatrix<T, kTokens, kTile>;

  JK_DEVICE StageReader(const void* forward, const void* backward, Block<const T> out_grad)
      : forward_(static_cast<const Chunk*>(forward)),
        backward_(static_cast<const Chunk*>(backward)),
        out_grad_(out_grad) {}

  JK_DEVICE void Next(typename Shared<T>::Stage& stage) {
    if (out_grad_.columns > 0) {
      Chunk* to = reinterpret_cast<Chunk*>(stage.kept);
#pragma unroll
      for (int first = 0; first < kCopies; first += kThreads) {
        const unsigned own = first + threadIdx.x;
        if (first + kThreads > kCopies && own >= kCopies) break;
        CopyChunkAsync(to + own, forward_ + own, kChunkBytes);
        CopyChunkAsync(to + kCopies + own, backward_ + own, kChunkBytes);
      }
      CopyRows<false>(Columns{stage.out_grad}, out_grad_);
    }
    CommitCopies();
    forward_ += kCopies, backward_ += kCopies, out_grad_.data += kTile, out_grad_.columns -= kTile;
  }
};

template <typename T>
JK_DEVICE Tile<T> FetchTile(const typename Kept<T>::Fragment* tiles, int index) {
  if constexpr (std::is_same_v<T, float>) {
    return ToTile<T>(BitCast<Accumulator>(Unpack(tiles[index * kWarpSize + Lane()])));
  } else {
    return BitCast<Tile<T>>(
        LoadPacked<kLaneElements>(reinterpret_cast<const T*>(tiles + index * kWarpSize + Lane())));
  }
}

// For each of a lane's rows, its dot product with the same slice of `heads`.
template <typename Heads, int kTiles>
JK_DEVICE Floats<kLaneRows> RowDots(const Accumulator (&tiles)[kTiles], Heads heads, int row,
                                    int first_d) {
  Floats<kLaneRows> dots = {};
#pragma unroll
  for (int d = 0; d < kTiles; ++d) {
    const Accumulator own = ValuesOf(heads.template Load<Side::kLeft>(row, first_d + d * kTile));
#pragma unroll
    for (int e = 0; e < kLaneElements; ++e) dots[RowSlot(e)] += own.x[e] * tiles[d].x[e];
  }
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) dots[r] = RowSum(dots[r]);
  return dots;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    GradientsKernel(const DeltaBackwardArgs args, const Kept<T> forward, const Kept<T> backward,
                    const Divisor key_heads, const Divisor chunks, const int group,
                    bool has_aligned_rows) {
  using C = Chunking<T>;
  constexpr int kSlices = Shared<T>::kSlices, kSliceTiles = kDimTiles / kSlices;
  constexpr int kScoreTiles = CeilDiv(C::kTiles, kSlices), kStages = kStagesOf<T>;
  Shared<T>& shared = *DynamicShared<Shared<T>>();
  const typename C::Heads q{shared.q}, k{shared.k};
  const typename C::Square a{shared.a}, m{shared.m};
  auto& factors = shared.factors;

  const int number = key_heads.Quotient(blockIdx.x),
            key_head = blockIdx.x - number * key_heads.value;
  const int sequence = chunks.Quotient(number), chunk = number - sequence * chunks.value;
  const int first = chunk * C::kTokens;
  const Span span = args.sequences.At(sequence, false);
  const int64_t token = span.first + first;
  const int tokens = span.tokens - first;
  const int warp = Shuffle<int>(threadIdx.x / kWarpSize, 0), down = warp % C::kTiles,
            slice = warp / C::kTiles;
  const int row = down * kTile, first_d = slice * kSliceTiles * kTile;
  const int used_dim = args.key_dim <= kDim / 2 ? kDim / 2 : kDim;  // The scans keep no more.

  const auto keys_of = [&](auto* array) {
    return Block<std::remove_pointer_t<decltype(array)>>{array + args.KeyAt(token, key_head),
                                                         args.key_stride, tokens, args.key_dim,
                                                         has_aligned_rows};
  };
  const auto values_of = [&](auto* array, int head) {
    return Block<std::remove_pointer_t<decltype(array)>>{array + args.OutAt(token, head),
                                                         args.value_stride, tokens, args.value_dim,
                                                         has_aligned_rows};
  };
  const int first_head = key_head * group, end_head = first_head + group;

  Accumulator q_grad[kSliceTiles] = {}, k_grad[kSliceTiles] = {};
#pragma unroll 1
  for (int head = first_head; head < end_head; ++head) {
    if (threadIdx.x < sizeof(factors) / kChunkBytes) {
      const auto& from =
          FirstMatrices<T>(args, span, sequence, head)[int64_t{chunk} * args.value_heads]
              .token_factors;
      CopyChunkAsync(reinterpret_cast<Chunk*>(&factors) + threadIdx.x,
                     reinterpret_cast<const Chunk*>(&from) + threadIdx.x, kChunkBytes);
    }
    StageReader<T> reader(forward.At(args, span.state, head, chunk),
                          backward.At(args, span.state, head, chunk),
                          values_of(static_cast<const T*>(args.out_grad), head));
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) reader.Next(shared.StageAt(i));
    if (head == first_head) {  // These are not needed until the stages are done.
      CopyRows<false>(q, keys_of(static_cast<const T*>(args.q)));
      CopyRows<false>(k, keys_of(static_cast<const T*>(args.k)));
    }

    Accumulator asked[kSliceTiles] = {}, read[kSliceTiles] = {}, written[kSliceTiles] = {};
    Accumulator by_out[kScoreTiles] = {}, by_pull[kScoreTiles] = {};
    float overlap = 0;
    Block<T> v_grads = values_of(static_cast<T*>(args.v_grad), head);
    v_grads.data += row * v_grads.stride, v_grads.rows -= row;
#pragma unroll 1
    for (int tile = 0, slot = 0; tile < forward.column_tiles; ++tile) {
      WaitForCopies<kStages - 2>();
      __syncthreads();
      reader.Next(shared.StageAt(slot ? slot - 1 : kStages - 1));
      auto& stage = shared.StageAt(slot);
      slot = slot + 1 < kStages ? slot + 1 : 0;
      const auto *states = stage.kept[0], *gradients = stage.kept[1];
      const Tile<T> out_grad =
          typename StageReader<T>::Columns{stage.out_grad}.template Load<Side::kLeft>(row, 0);
      const Tile<T> error = FetchTile<T>(states, kDimTiles + down);
      const Tile<T> pull = FetchTile<T>(gradients, kDimTiles + down);
      // With no branch between them, the products overlap. Those above the diagonal are dropped.
      const auto add_scores = [&] {
#pragma unroll
        for (int i = 0; i < kScoreTiles; ++i) {
          const Tile<T> other = FetchTile<T>(states, kDimTiles + Min(slice + i * kSlices, down));
          Mma(by_out[i], out_grad, other), Mma(by_pull[i], pull, other);
        }
      };
      if (first_d < used_dim) {
#pragma unroll
        for (int d = 0; d < kSliceTiles; ++d) {
          const Tile<T> state = FetchTile<T>(states, slice * kSliceTiles + d);
          const Tile<T> gradient = FetchTile<T>(gradients, slice * kSliceTiles + d);
          Mma(asked[d], out_grad, state), Mma(read[d], pull, state),
              Mma(written[d], error, gradient);
        }
        static_assert(kSliceTiles == C::kTiles);
        const auto values = [&](const auto* kept) {
          return BitCast<Floats<kLaneElements>>(
              ValuesOf(FetchTile<T>(kept, slice * kSliceTiles + down)));
        };
        overlap += Dot(values(states), values(gradients));
        add_scores();
      } else {
        add_scores();
      }
      if (slice == kSlices - 1) {
        Accumulator v_grad = ValuesOf(pull);
        ForEach(v_grad, [&](float& x, int r, int) { x *= factors.betas[row + r]; });
        v_grads.Write(0, tile * kTile, v_grad);
      }
    }
    if (forward.column_tiles < kStages) WaitForCopies<0>(), __syncthreads();  // for q and k

#pragma unroll
    for (int n = 0; n < kScoreTiles; ++n) {
      const int column = (slice + n * kSlices) * kTile;
      if (column > row) break;
#pragma unroll
      for (int e = 0; e < kLaneElements; ++e) {
        const int i = row + TileRow(RowSlot(e)), j = column + TileColumn(e);
        float &out = by_out[n].x[e], &pull = by_pull[n].x[e];
        if (i == j && i < tokens) args.beta_grad[(token + i) * args.value_heads + head] = pull;
        const float weight = factors.levels[i].DecayFrom(factors.levels[j]) * factors.betas[j] *
                             factors.k_factors[j];
        out = j <= i ? out * weight * factors.q_factors[i] : 0;
        pull = j < i ? -pull * weight * factors.betas[i] * factors.k_factors[i] : 0;
      }
      StoreTile(a, row, column, by_out[n]), StoreTile(m, row, column, by_pull[n]);
    }
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const int i = row + TileRow(r);
      const float in = factors.levels[i].DecayFrom({}),
                  key = factors.betas[i] * factors.k_factors[i];
      const float out = factors.levels[C::kTokens].DecayFrom(factors.levels[i]);
#pragma unroll
      for (int n = 0; n < kSliceTiles * kLaneElements; ++n) {
        const int d = n / kLaneElements, e = n % kLaneElements;
        if (RowSlot(e) != r) continue;
        asked[d].x[e] *= in * factors.q_factors[i];
        read[d].x[e] *= -in * key, written[d].x[e] *= out * key;
      }
    }
    const Floats<kLaneRows> carried = RowDots(written, k, row, first_d);
    overlap = WarpReduce(overlap, Plus{}) * factors.levels[C::kTokens].DecayFrom({});
    __syncthreads();

    const auto right = [&](typename C::Heads heads, int t, int d) {
      return heads.template Load<Side::kRightTransposed>(t, first_d + d * kTile);
    };
#pragma unroll 1
    for (int t = 0; t <= row; t += kTile) {
      const Tile<T> own_a = a.template Load<Side::kLeft>(row, t),
                    own_m = m.template Load<Side::kLeft>(row, t);
#pragma unroll
      for (int d = 0; d < kSliceTiles; ++d) {
        const Tile<T> keys = right(k, t, d);
        Mma(asked[d], own_a, keys), Mma(read[d], own_m, keys);
      }
    }
#pragma unroll 1
    for (int t = row; t < C::kTokens; t += kTile) {
      const Tile<T> own_a = a.template Load<Side::kRightTransposed>(t, row);
      const Tile<T> own_m = m.template Load<Side::kRightTransposed>(t, row);
#pragma unroll
      for (int d = 0; d < kSliceTiles; ++d)
        Mma(written[d], own_a, right(q, t, d)), Mma(written[d], own_m, right(k, t, d));
    }

#pragma unroll
    for (int n = 0; n < kSliceTiles * kLaneElements; ++n) {
      const int d = n / kLaneElements, e = n % kLaneElements;
      q_grad[d].x[e] += asked[d].x[e], k_grad[d].x[e] += read[d].x[e] + written[d].x[e];
      read[d].x[e] -= written[d].x[e];
    }
    const Floats<kLaneRows> falls =
        RowDots(asked, q, row, first_d) + RowDots(read, k, row, first_d);
#pragma unroll
    for (int r = 0; TileColumn(0) == 0 && r < kLaneRows; ++r) {
      shared.to_later[row + TileRow(r)][slice] = carried[r];
      shared.to_earlier[row + TileRow(r)][slice] = falls[r] + carried[r];
    }
    if (Lane() == 0) shared.overlaps[warp] = overlap;
    __syncthreads();

    constexpr int kLanesPerToken = kThreads / C::kTokens;
    const int t = threadIdx.x / kLanesPerToken, own = threadIdx.x % kLanesPerToken;
    float g_grad = 0;
    for (int i = own; i < kWarps; i += kLanesPerToken) g_grad += shared.overlaps[i];
#pragma unroll 8
    for (int i = own; i < C::kTokens * kSlices; i += kLanesPerToken) {
      const int j = i / kSlices;
      g_grad += (j < t ? shared.to_later : shared.to_earlier)[j][i % kSlices];
    }
    g_grad = WarpReduce(g_grad, Plus{}, kLanesPerToken);
    if (own == 0 && t < tokens) {
      args.g_grad[(token + t) * args.value_heads + head] =
          args.sequences.Restarts(span, first + t) ? 0 : g_grad;
    }
  }

  // Through the norm: x's gradient loses its part along x.
  const auto finish = [&](Accumulator(&gradient)[kSliceTiles], typename C::Heads heads,
                          const float* own_factors, float scale, void* to) {
    const Floats<kLaneRows> dots = RowDots(gradient, heads, row, first_d);
    __syncthreads();
#pragma unroll
    for (int r = 0; TileColumn(0) == 0 && r < kLaneRows; ++r)
      shared.to_later[row + TileRow(r)][slice] = dots[r];
    __syncthreads();
    Floats<kLaneRows> along = {};
#pragma unroll
    for (int r = 0; args.normalizes && scale != 0 && r < kLaneRows; ++r) {
      for (float part : shared.to_later[row + TileRow(r)]) along[r] += part;
      const float inverse_norm = own_factors[row + TileRow(r)] / scale;
      along[r] *= inverse_norm * inverse_norm;
    }
#pragma unroll
    for (int d = 0; d < kSliceTiles; ++d) {
      const Accumulator x = ValuesOf(heads.template Load<Side::kLeft>(row, first_d + d * kTile));
#pragma unroll
      for (int e = 0; e < kLaneElements; ++e) gradient[d].x[e] -= along[RowSlot(e)] * x.x[e];
      keys_of(static_cast<T*>(to)).Write(row, first_d + d * kTile, gradient[d]);
    }
  };
  finish(q_grad, q, factors.q_factors, args.scale, args.q_grad);
  finish(k_grad, k, factors.k_factors, 1, args.k_grad);
}

}  // namespace
}  // namespace gpu::delta

void DeltaRuleBackward(const Device& device, const DeltaBackwardArgs& args) {
  using namespace gpu;
  using namespace gpu::delta;
  const bool whole =
      HasAlignedRows(args) && Aligned(args.out_grad, args.q_grad, args.k_grad, args.v_grad);
  ScanForGradients(device, args, whole);
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    static_assert(kStagesOf<T> >= 2);
    const Kept<T> forward = KeptBy<T>(args, false);
    const unsigned blocks =
        Blocks(int64_t{args.sequences.count} * forward.chunks * args.key_heads, 1);
    Launch(GradientsKernel<T>, {blocks, kThreads, Shared<T>::Bytes(kStagesOf<T>)}, device, args,
           forward, KeptBy<T>(args, true), Divisor(args.key_heads), Divisor(forward.chunks),
           args.Group(), whole);
  });
}

}  // namespace jk
