// What the delta rule's GPU kernels share. Those for many tokens take a chunk at a time.
//
// Within a chunk, D[i, j] is the decay from token j to token i. Norms and the scale stay outside
// the products, as a factor for each token, so q and k are never rounded again.
#pragma once

#include <cstddef>

#include "gpu/async_copy.h"
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "gpu/sequences.h"
#include "gpu/shared_matrix.h"
#include "gpu/vector.h"
#include "ops/gated_delta_rule/gated_delta_rule.h"

namespace jk::gpu::delta {

inline constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
inline constexpr int kDim = kMaxDeltaKeyDim, kDimTiles = kDim / kTile;
static_assert(kDeltaGpuColumns == kTile && kWarps * kTile == kDim);

template <typename T>
struct Chunking {
  static constexpr int kTokens = kDeltaChunk * 2 / sizeof(T) * 32 / kWarpSize;
  static constexpr int kTiles = kTokens / kTile;
  using Heads = SharedMatrix<T, kTokens, kDim>;
  using Square = SharedMatrix<T, kTokens, kTokens>;
};

// Whether a scan gives the result, or what the kernel of the gradients needs of either direction.
// The errors alone need no queries.
enum class Goal { kOut, kErrors, kPulls };

// A sum of g, in two parts, since a small difference of two large sums must keep its precision.
struct alignas(8) Level {
  float coarse, fine;

  JK_DEVICE float DecayFrom(Level earlier) const {
    return FastExp2(((coarse - earlier.coarse) + (fine - earlier.fine)) * kLog2E);
  }
};

// A chunk's numbers for each token, padded to a line of the cache.
// The incoming state has level 0, and the outgoing one the last.
template <int kTokens>
struct alignas(kChunkBytes) TokenFactors {
  Level levels[kTokens + 1];
  float betas[kTokens], q_factors[kTokens], k_factors[kTokens], padding[30];
};

// A chunk's part of a scan, whatever the state. The chunks are numbered as FindPart has them.
template <typename T>
struct Matrices {
  using C = Chunking<T>;

  // The tiles of a lower triangle, row by row.
  struct Triangle {
    using Part = SharedMatrix<T, kTile, kTile>;
    alignas(kChunkBytes) char data[C::kTiles * (C::kTiles + 1) / 2 * Part::kBytes];

    JK_DEVICE Part At(int down, int across) {
      return {data + (down * (down + 1) / 2 + across) * Part::kBytes};
    }
    template <Side kSide>
    JK_DEVICE Tile<T> Load(int down, int across) {
      return At(down, across).template Load<kSide>(0, 0);
    }
  };

  // By token: the factors of what q and k read from the state, and of what they write to it.
  float q_factors_in_state[C::kTokens], k_reads[C::kTokens], k_writes[C::kTokens];
  float decay, padding[31];
  Triangle system;  // minus its matrix, with the diagonal tiles replaced by their inverses
  Triangle mixing;  // the weights of the earlier tokens that meet queries
  TokenFactors<C::kTokens> token_factors;  // Only the pulls have these, for the gradients.

  // The pieces of 16 bytes that a scan reads.
  JK_INLINE static constexpr int CopiesFor(Goal goal) {
    return (offsetof(Matrices, token_factors) - (goal == Goal::kErrors ? sizeof(Triangle) : 0)) /
           kChunkBytes;
  }
};

// A head's matrices for the first chunk of a span. Each later chunk's are value_heads further on.
template <typename T>
JK_DEVICE const Matrices<T>* FirstMatrices(const DeltaArgs& args, const Span& span, int sequence,
                                           int head) {
  return static_cast<const Matrices<T>*>(args.matrices) + head +
         (span.first / Chunking<T>::kTokens + sequence) * args.value_heads;
}

// What a scan leaves for the kernel of the gradients: tiles as the lanes hold them. For each chunk
// and 16 value columns of a head, the state that it met, and then its solution for each token.
template <typename T>
struct Kept {
  using Fragment = Packed<T, kLaneElements>;
  static constexpr int kTiles = kDimTiles + Chunking<T>::kTiles;

  Fragment* data;
  int chunks, column_tiles;

  JK_INLINE int64_t HeadFragments() const { return int64_t{column_tiles} * kTiles * kWarpSize; }
  JK_DEVICE Fragment* At(const DeltaArgs& args, int row, int head, int chunk) const {
    return data + ((int64_t{row} * chunks + chunk) * args.value_heads + head) * HeadFragments();
  }
};

inline bool HasAlignedRows(const DeltaArgs& args) {
  const int run = kChunkBytes / SizeOf(args.dtype);
  return args.key_dim % run == 0 && args.value_dim % run == 0 &&
         Aligned(args.q, args.k, args.v, args.out);
}

JK_INLINE bool IsScanned(const DeltaArgs& args, const Span& span) {
  return span.Runs() && !(args.sequences.is_ragged && span.tokens == 1);
}

// Spans of one token, and the results of those that do not run.
void Step(const Device& device, const DeltaArgs& args);
// The other spans.
void Scan(const Device& device, const DeltaArgs& args);
void WriteMatrices(const Device& device, const DeltaArgs& args, Goal goal, bool has_aligned_rows);
// Both directions of a dense batch, into the two halves of the scratch.
void ScanForGradients(const Device& device, const DeltaBackwardArgs& args, bool has_aligned_rows);

template <typename T>
Kept<T> KeptBy(const DeltaBackwardArgs& args, bool backward) {
  using Fragment = typename Kept<T>::Fragment;
  Kept<T> kept{static_cast<Fragment*>(args.scratch),
               CeilDiv(args.sequences.tokens, Chunking<T>::kTokens),
               CeilDiv(args.value_dim, kTile)};
  const int64_t half =
      int64_t{args.sequences.count} * kept.chunks * args.value_heads * kept.HeadFragments();
  Require(args.scratch_bytes >= 2 * half * int{sizeof(Fragment)} && Aligned(args.scratch),
          "scratch is too small");
  if (backward) kept.data += half;
  return kept;
}

template <typename Body>
JK_DEVICE void ForEach(Accumulator& tile, Body body) {
#pragma unroll
  for (int e = 0; e < kLaneElements; ++e) body(tile.x[e], TileRow(RowSlot(e)), TileColumn(e));
}

template <typename T>
JK_DEVICE Accumulator ValuesOf(const Tile<T>& tile) {
  Accumulator values = {};
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (const auto& term : tile.terms) {
        const float2 pair = UnpackPair<BFloat16>(term.pairs[i]);
        values.x[2 * i] += pair.x, values.x[2 * i + 1] += pair.y;
      }
    } else {
      const float2 pair = UnpackPair<T>(tile.pairs[i]);
      values.x[2 * i] = pair.x, values.x[2 * i + 1] = pair.y;
    }
  }
  return values;
}

template <typename T, int kRows, int kColumns>
JK_DEVICE void StoreTile(SharedMatrix<T, kRows, kColumns> to, int row, int column,
                         const Accumulator& tile) {
#pragma unroll
  for (int e = 0; e < kLaneElements; e += 2) {
    Store(to.At(row + TileRow(RowSlot(e)), column + TileColumn(e)),
          Floats<2>{{tile.x[e], tile.x[e + 1]}});
  }
}

// Some rows and columns of an array. Aligned rows start and end at multiples of 16 bytes.
template <typename T>
struct Block {
  T* data;
  int64_t stride;
  int rows, columns;
  bool has_aligned_rows;

  // The whole warp must call it.
  JK_DEVICE void Write(int row, int column, const Accumulator& tile) const {
    if (has_aligned_rows && row + kTile <= rows && column + kTile <= columns)
      return WriteWhole(data + row * stride + column, tile);
#pragma unroll
    for (int e = 0; e < kLaneElements; e += 2) {
      const int r = row + TileRow(RowSlot(e)), c = column + TileColumn(e);
      if (r >= rows || c >= columns) continue;
      T* at = data + r * stride + c;
      Store(at, Splat<1>(tile.x[e]));
      if (c + 1 < columns) Store(at + 1, Splat<1>(tile.x[e + 1]));
    }
  }

 private:
  JK_DEVICE void WriteWhole(T* corner, const Accumulator& tile) const {
    if constexpr (sizeof(T) == 2) {
      const Tile<T> packed = ToTile<T>(tile);
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        StorePacked(corner + TileRow(r) * stride + QuadColumn(),
                    ToQuad<T>(packed.pairs[r], packed.pairs[r + kLaneRows]));
      }
    } else {
#pragma unroll
      for (int e = 0; e < kLaneElements; e += 2) {
        Store(corner + TileRow(RowSlot(e)) * stride + TileColumn(e),
              Floats<2>{{tile.x[e], tile.x[e + 1]}});
      }
    }
  }
};

// The whole block starts to copy `from`, with zeros around it. If kReversed, the last row of `to`
// gets its first.
template <bool kReversed, typename T, int kRows, int kColumns>
JK_DEVICE void CopyRows(SharedMatrix<T, kRows, kColumns> to, Block<const T> from) {
  constexpr int kRun = kChunkBytes / sizeof(T), kRuns = kColumns / kRun;
  const auto place = [](int row) { return kReversed ? kRows - 1 - row : row; };
  if (from.has_aligned_rows) {
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads / kRuns) {
      const int row = first + threadIdx.x / kRuns, column = threadIdx.x % kRuns * kRun;
      if (kThreads / kRuns > kRows && row >= kRows) break;
      const bool inside = row < from.rows && column < from.columns;
      CopyChunkAsync(to.At(place(row), column),
                     from.data + (inside ? row * from.stride + column : 0),
                     inside ? kChunkBytes : 0);
    }
    return;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < kRows * kColumns; i += kThreads) {
    const int row = i / kColumns, column = i % kColumns;
    *to.At(place(row), column) =
        row < from.rows && column < from.columns ? from.data[row * from.stride + column] : T{};
  }
}

}  // namespace jk::gpu::delta
