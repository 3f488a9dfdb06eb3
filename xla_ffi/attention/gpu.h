// What the attention kernels share on a GPU: their arguments, formats and launchers.
#pragma once

#include "attention/args.h"
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "gpu/shared_matrix.h"
#include "gpu/vector.h"

namespace jk::gpu {

inline constexpr int kMaxTiledHeadDim = 256;

// The lse of a row that a tiled kernel leaves for FinishRows to compute exactly.
JK_INLINE float UnfinishedLse() { return Infinity(); }

struct TiledArgs : AttentionArgs {
  Divisor by_page_size, by_group;
  bool adjusts_scores;      // by a soft cap or ALiBi
  bool whole_query_chunks;  // rows of q and out are whole, aligned 16-byte chunks
  bool whole_key_chunks, whole_value_chunks;
  bool transposed_values;  // a split cache, whose value chunks run along the tokens

  int value_run_shift;  // log2 of how many such chunks are surely adjacent

  struct Row {
    int token, head, position;
    int index;  // into lse, and into the rows of q and out
  };

  // Rows past the block's end stand for its last one.
  JK_DEVICE Row Locate(const QueryBlock& block, int row) const {
    const int packed = block.first_row + Min(row, block.rows - 1);
    const int query = by_group.Quotient(packed);
    const int token = block.first_token + query;
    const int head = block.kv_head * group + packed - query * group;
    return {token, head, block.first_position + query, token * heads + head};
  }
};

// The type that the matrix units take, the cache's type, and the head size rounded up. Fp8 stands
// for both FP8 formats. They widen exactly to float16, so 16-bit queries of either type meet them
// in float16.
template <typename OperandType, typename StoredType, int kPaddedDim>
struct Format {
  using Operand = OperandType;
  using Stored = StoredType;
  static constexpr int kDim = kPaddedDim;
  static constexpr bool kFloat32 = std::is_same_v<Operand, float>;
  static constexpr bool kFp8 = std::is_same_v<Stored, Fp8>;
  // A 16-bit tile load of FP8 yields two tiles: the even and the odd elements of 32.
  static constexpr bool kInterleaved = kFp8 && !kFloat32;
};

// The results of wide heads. Their kernel applies a cache's scales itself.
template <typename T>
using WideSums = Format<T, T, kWideValueDim>;

template <typename Visitor>
void VisitHeadDim(int head_dim, Visitor&& visit) {
  if (head_dim <= kNarrowestTile) return visit(std::integral_constant<int, kNarrowestTile>{});
  if (head_dim <= 128) return visit(std::integral_constant<int, 128>{});
  return visit(std::integral_constant<int, kMaxTiledHeadDim>{});
}

template <typename Visitor>
void VisitFormat(const AttentionArgs& args, Visitor&& visit) {
  VisitHeadDim(args.cache.head_dim, [&](auto dim) {
    VisitFloat(args.dtype, [&](auto activation) {
      using T = decltype(activation);
      using Widened = std::conditional_t<std::is_same_v<T, float>, float, Float16>;
      if (IsFp8(args.cache.dtype)) return visit(Format<Widened, Fp8, decltype(dim)::value>{});
      return visit(Format<T, T, decltype(dim)::value>{});
    });
  });
}

// The same for exact attention, which takes no FP8.
template <typename Visitor>
void VisitExactFormat(const AttentionArgs& args, Visitor&& visit) {
  Require(!IsFp8(args.cache.dtype), "attention by pieces takes no FP8 cache");
  VisitFormat(args, [&](auto format) {
    if constexpr (!decltype(format)::kFp8) visit(format);
  });
}

// Each of its kernels takes this many tiles of keys at a step, since a step shares one peak.
template <typename F>
inline constexpr int kExactKeyTiles = F::kFloat32       ? 1
                                      : kWarpSize == 64 ? 2
                                                        : 4;

JK_DEVICE float ReadElement(const PagedArray& array, DType dtype, int64_t i) {
  if (dtype == DType::kFp8) return ToFloat(static_cast<const Fp8*>(array.data)[i]);
  if (dtype == DType::kFp8Fnuz) return ToFloat(static_cast<const Fp8Fnuz*>(array.data)[i]);
  return AnyFloats{array.data, dtype}[i];
}

// Whether a head is latent, or too large for one warp's registers.
inline bool IsWide(const PagedCache& cache) {
  return cache.is_latent || cache.head_dim > kMaxTiledHeadDim;
}

TiledArgs ForTiles(const AttentionArgs& args);

}  // namespace jk::gpu
