// The usual epilogue: a bias, then an activation or a residual, and the store.
#pragma once

#include "gemm/job.h"
#include "gpu/activation.h"
#include "gpu/mma.h"
#include "gpu/store_hopper.h"
#include "gpu/strip.h"
#include "gpu/vector.h"

namespace jk::gpu {

inline constexpr int kPiece = 8;  // adjacent results that a thread finishes together

// A warp's room in shared memory, in which its sums become pieces.
struct alignas(16) Staging {
  static constexpr int kColumns = 2 * kTile;
  float values[kTile * kColumns];

  // The permutation keeps both the stores and the loads from bank conflicts.
  JK_DEVICE float* At(int row, int column) {
    return values + row * kColumns + (column ^ ((row & 3) << 3 | (row & 1) << 2));
  }
  JK_DEVICE Floats<kPiece> Piece(int row, int column) {
    const Floats<4> low = Load<4>(At(row, column)), high = Load<4>(At(row, column + 4));
    return {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
  }
};

struct Output {
  DType dtype;
  int32_t width;  // of y
  void *y, *hidden;
  RowOrder order;
  AnyFloats bias;  // [groups, width]
  float bias_share;
  const float* fill;  // added, in the groups from `first_filled` on
  int32_t first_filled;
  const void* residual;
  Activation activation;
  int32_t half;
  bool rounds_first;  // before the residual is added, as if by another kernel
  bool aligned, is_plain;

  // Call it once the rest is set.
  void Plan() {
    aligned = width % kPiece == 0 && half % kPiece == 0 && Aligned(y, hidden, bias.data, residual);
    is_plain = aligned && dtype == DType::kBFloat16 && !bias && !residual &&
               activation.kind != Activation::Kind::kGeneral;
  }

  // One piece of a row of the result, from column `own` of the tile. `up` is its partners' sums.
  template <bool kPlain = false>
  JK_DEVICE void Emit(const ResultTile& tile, int64_t row, int own, Floats<kPiece> sums,
                      Floats<kPiece> up) const {
    const int count = tile.columns - own, column = tile.first_column + own;
    if (count <= 0) return;
    const int64_t at = row * width + column;
    if constexpr (!kPlain) {
      if (IsFilled(tile)) {
        sums = sums + Splat<kPiece>(*fill);
      } else if (bias) {
        const int64_t first = int64_t{tile.group} * width + column;
        sums = sums + Read(bias, first, count) * bias_share;
        if (activation) up = up + Read(bias, first + half, count) * bias_share;
      }
      if (residual)
        sums = (rounds_first ? Rounded<false>(sums) : sums) + Read({residual, dtype}, at, count);
    }
    if (y) Write<kPlain>(y, at, count, sums);
    if (!activation) return;
    if (y) Write<kPlain>(y, at + half, count, up);
    // The halves are rounded whether or not they are stored.
    sums = Rounded<kPlain>(sums), up = Rounded<kPlain>(up);
    sums = kPlain ? Activate(PlainSwiglu{}, sums, up) : Activate(activation, sums, up);
    Write<kPlain>(hidden, row * (width / 2) + tile.first_hidden + own, count, sums);
  }

  // A warp's sums, whose corner is at (row, column) of the block's. If kSwapped, the block holds
  // the transpose of its tile.
  template <bool kSwapped, int kDown, int kAcross>
  JK_DEVICE void Finish(const ResultTile& tile, const Accumulator (&sums)[kDown][kAcross], int row,
                        int column, Staging& staging) const {
    constexpr int kPairs = kAcross / 2;
    const bool plain = is_plain && !IsFilled(tile);
#if defined(JK_HOPPER_DEVICE)
    if constexpr (kDown == 1 && kAcross % (2 * hopper::kPassTiles) == 0) {
      if (plain && !(kSwapped && activation) && column == 0 && tile.rows > 0)
        return FinishPlain<kSwapped>(tile, sums[0], row, staging);
    }
#endif
    int own_row = 0;  // Lane i looks up the stage's row i.
#pragma unroll 1
    for (int stage = 0; stage < kDown * kPairs; ++stage) {
      const int down = row + stage / kPairs * kTile, across = column + stage % kPairs * 2 * kTile;
      const int first_row = kSwapped ? across : down, first_line = kSwapped ? down : across;
      if (first_row >= tile.rows) break;
      if (kSwapped || stage % kPairs == 0) {
        own_row = order.Row(tile.first_row + Min(first_row + Lane(), tile.rows - 1));
      }
      SyncWarp();
#pragma unroll
      for (int i = 0; i < kDown * kPairs; ++i) {  // Registers take no index that varies.
        if (i == stage) Put<kSwapped>(&sums[i / kPairs][i % kPairs * 2], staging);
      }
      SyncWarp();
      plain ? EmitStage<kSwapped, true>(tile, first_row, first_line, own_row, staging)
            : EmitStage<kSwapped, false>(tile, first_row, first_line, own_row, staging);
    }
  }

 private:
  JK_DEVICE bool IsFilled(const ResultTile& tile) const {
    return fill && tile.group >= first_filled;
  }

#if defined(JK_HOPPER_DEVICE)
  template <bool kSwapped, int kTiles>
  JK_DEVICE void FinishPlain(const ResultTile& tile, const Accumulator (&sums)[kTiles], int row,
                             Staging& staging) const {
    const auto starts = [&](void* to, int stride, int column) {
      return [=, &tile](int i) {
        const int own = kSwapped ? i : row + i;
        const int64_t place = order.Row(tile.first_row + Min(own, tile.rows - 1));
        return own < tile.rows ? static_cast<BFloat16*>(to) + (place * stride + column) : nullptr;
      };
    };
    const auto whole = [&](int t) { return ToTile<BFloat16>(sums[t]); };
    if constexpr (kSwapped) {
      hopper::StoreTransposedTiles<kTiles>(&staging, tile.columns - row, whole,
                                           starts(y, width, tile.first_column + row));
    } else if (!activation) {
      hopper::StoreRowOfTiles<kTiles>(&staging, tile.columns, whole,
                                      starts(y, width, tile.first_column));
    } else {
      // A tile has eight gates, and then their partners.
      const auto side = [&](int t, int is_up) {
        const Tile<BFloat16> left = whole(2 * t), right = whole(2 * t + 1);
        const int i = 2 * is_up;
        return Tile<BFloat16>{
            {left.pairs[i], left.pairs[i + 1], right.pairs[i], right.pairs[i + 1]}};
      };
      const auto store = [&](auto get, void* to, int stride, int column) {
        hopper::StoreRowOfTiles<kTiles / 2>(&staging, tile.columns, get,
                                            starts(to, stride, column));
      };
      if (y) store([&](int t) { return side(t, 0); }, y, width, tile.first_column);
      if (y) store([&](int t) { return side(t, 1); }, y, width, tile.first_column + half);
      const auto activated = [&](int t) {
        const auto values = [&](int i) { return Unpack(BitCast<Packed<BFloat16, 8>>(side(t, i))); };
        return BitCast<Tile<BFloat16>>(
            Pack<BFloat16>(Activate(PlainSwiglu{}, values(0), values(1))));
      };
      store(activated, hidden, width / 2, tile.first_hidden);
    }
  }
#endif

  // If kSwapped, a row of the staging holds two rows of the result, with 16 columns each.
  template <bool kSwapped>
  JK_DEVICE static void Put(const Accumulator* two, Staging& staging) {
#pragma unroll
    for (int i = 0; i < 2 * kLanePairs; ++i) {
      const int e = i % kLanePairs * 2, r = TileRow(RowSlot(e));
      const int c = i / kLanePairs * kTile + TileColumn(e);
      const Floats<2> pair = {{two[i / kLanePairs].x[e], two[i / kLanePairs].x[e + 1]}};
      if constexpr (kSwapped) {
        *staging.At(c / 2, r) = pair[0], *staging.At(c / 2, kTile + r) = pair[1];
      } else {
        Store(staging.At(r, c), pair);
      }
    }
  }

  template <bool kSwapped, bool kPlain>
  JK_DEVICE void EmitStage(const ResultTile& tile, int first_row, int first_line, int own_row,
                           Staging& staging) const {
    const auto emit = [&](int index, bool gated) {
      const int r = index / Staging::kColumns % kTile, c = index % Staging::kColumns;
      const int row = kSwapped ? 2 * r + c / kTile : r,
                line = first_line + (kSwapped ? c % kTile : c);
      const int64_t place = Shuffle(own_row, row);
      const Floats<kPiece> sums = staging.Piece(r, c),
                           up = gated ? staging.Piece(r, c + kPiece) : sums;
      if (index >= kTile * Staging::kColumns || first_row + row >= tile.rows) return;
      Emit<kPlain>(tile, place, line >> gated, sums, up);
    };
    constexpr int kTrips = kTile * Staging::kColumns / kPiece / kWarpSize;
    if constexpr (kPlain) {
      if (activation) return emit(Lane() * 2 * kPiece, true);
#pragma unroll
      for (int i = 0; i < kTrips; ++i) emit((i * kWarpSize + Lane()) * kPiece, false);
    } else {
      const bool gated = bool(activation);
#pragma unroll 1
      for (int i = 0; i < (gated ? 1 : kTrips); ++i)
        emit((i * kWarpSize + Lane()) * kPiece << gated, gated);
    }
  }

  template <bool kPlain>
  JK_DEVICE Floats<kPiece> Rounded(const Floats<kPiece>& x) const {
    if (kPlain || dtype == DType::kBFloat16) return Unpack(Pack<BFloat16>(x));
    return dtype == DType::kFloat32 ? x : Unpack(Pack<Float16>(x));
  }

  JK_DEVICE Floats<kPiece> Read(AnyFloats from, int64_t at, int count) const {
    return ReadSome<kPiece>(from, at, count, aligned);
  }

  template <bool kPlain>
  JK_DEVICE void Write(void* to, int64_t at, int count, Floats<kPiece> values) const {
    const auto store = [&](int64_t index, const auto& some) {
      if (kPlain || dtype == DType::kBFloat16)
        return Store(static_cast<BFloat16*>(to) + index, some);
      if (dtype == DType::kFloat32) return Store(static_cast<float*>(to) + index, some);
      Store(static_cast<Float16*>(to) + index, some);
    };
    const bool is_whole = kPlain || aligned;
    if (is_whole) store(at, values);
#pragma unroll 1
    for (int i = 0; !is_whole && i < Min(count, kPiece); ++i) {
      store(at + i, Splat<1>(values[0]));
#pragma unroll
      for (int j = 1; j < kPiece; ++j) values[j - 1] = values[j];
    }
  }
};

}  // namespace jk::gpu
