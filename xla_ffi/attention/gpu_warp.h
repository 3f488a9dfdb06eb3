// One warp's two products, Q·Kᵀ and P·V, on tiles in shared memory.
#pragma once

#include "attention/gpu_output.h"
#include "gpu/async_copy.h"
#include "gpu/reduce.h"

namespace jk::gpu {

// Rewrites 16-bit queries in place to meet interleaved FP8 keys: as float16, with the even elements
// of each 32 first. Each row is scaled by a power of two into float16's range, and `undo` gets the
// inverse. The whole block must call it.
template <int kThreads, int kRows, int kDim>
JK_DEVICE void InterleaveQueries(SharedMatrix<Float16, kRows, kDim> q, DType dtype, float* undo) {
  constexpr int kLanesPerRow = kDim / 32;
#pragma unroll 1
  for (int first = 0; first < kRows * kLanesPerRow; first += kThreads) {
    const int item = first + threadIdx.x, row = item / kLanesPerRow, d = item % kLanesPerRow * 32;
    Floats<8> values[4] = {};
    float largest = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (row < kRows) values[c] = Load<8>(AnyFloats{q.At(row, d + 8 * c), dtype}, 0);
#pragma unroll
      for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[c][i]));
    }
    largest = WarpReduce(largest, Maximum{}, kLanesPerRow);
    if (row >= kRows) continue;
    const int shift = 127 + 14 - Min(Max(BitCast<int>(largest) >> 23, 15), 254);
    const float gain = BitCast<float>((127 + shift) << 23);
    if (d == 0) undo[row] = BitCast<float>((127 - shift) << 23);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      Floats<8> picked;
#pragma unroll
      for (int i = 0; i < 8; ++i) picked[i] = gain * values[c % 2 * 2 + i / 4][i % 4 * 2 + c / 2];
      Store<8>(q.At(row, d + 8 * c), picked);
    }
  }
}

// The running attention of kRowTiles * 16 rows, which takes kKeyTiles * 16 keys at a step.
template <typename F, int kRowTiles, int kKeyTiles>
struct WarpAttention {
  using Operand = typename F::Operand;
  using Stored = typename F::Stored;
  static constexpr int kDimTiles = F::kDim / kTile, kKeys = kKeyTiles * kTile;
  using Rows = SharedMatrix<Stored, kKeys, F::kDim>;
  using Columns = SharedMatrix<Stored, F::kDim, kKeys>;

  Accumulator out[kRowTiles][kDimTiles] = {};
  Accumulator scores[kRowTiles][kKeyTiles];
  TileSoftmax softmax[kRowTiles];
  RowFactors scale[kRowTiles];

  // `undo` is this warp's part of what InterleaveQueries gave.
  JK_DEVICE void Start(const TiledArgs& args, const QueryBlock& block, const float* undo) {
    const float common = args.scale * kLog2E * (F::kFp8 ? args.cache.k.Scale(block.kv_head) : 1);
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      softmax[m].Reset(block.bad);
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        scale[m].of[r] = F::kInterleaved ? common * undo[m * kTile + TileRow(r)] : common;
      }
    }
  }

  // `q` starts at this warp's first row.
  template <typename Queries>
  JK_DEVICE void MultiplyKeys(const TiledArgs& args, Queries q, char* keys) {
#pragma unroll
    for (auto& row : scores) ForElements(row, [](float& x, int, int) { x = 0; });
    VisitFp8(args, [&](auto fp8) {
#pragma unroll(F::kFloat32 ? 1 : kDimTiles / 2)
      for (int d = 0; d < F::kDim; d += 2 * kTile) {
        Tile<Operand> left[kRowTiles][2];
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
          left[m][0] = q.template Load<Side::kLeft>(m * kTile, d);
          left[m][1] = q.template Load<Side::kLeft>(m * kTile, d + kTile);
        }
#pragma unroll
        for (int n = 0; n < kKeyTiles; ++n) {
          const Pair right = LoadRows<Side::kRight>(args, fp8, Rows{keys}, n * kTile, d);
#pragma unroll
          for (int i = 0; i < 2 * kRowTiles; ++i) {
            Mma(scores[i % kRowTiles][n], left[i % kRowTiles][i / kRowTiles],
                right.tiles[i / kRowTiles]);
          }
        }
      }
    });
  }

  JK_DEVICE void Softmax(const TiledArgs& args, const QueryBlock& block, int first_row,
                         int first_key) {
    RowFactors pending[kRowTiles];
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      pending[m] = scale[m];
      AdjustScores<F::kFloat32>(args, block, first_row + m * kTile, first_key, scores[m],
                                pending[m]);
    }
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) softmax[m].Absorb(scores[m], pending[m]);
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) softmax[m].Rescale(out[m]);
  }

  JK_DEVICE void MultiplyValues(const TiledArgs& args, char* values) {
    VisitFp8(args, [&](auto fp8) {
      if (args.transposed_values) {
        Accumulate([&](int key, int d) { return LoadColumns(args, fp8, Columns{values}, key, d); });
      } else {
        MultiplyValueRows<decltype(fp8)>(args, values);
      }
    });
  }

  template <typename Fp8Kind = Fp8>
  JK_DEVICE void MultiplyValueRows(const TiledArgs& args, char* values) {
    Accumulate([&](int key, int d) {
      return LoadRows<Side::kRightTransposed>(args, Fp8Kind{}, Rows{values}, key, d);
    });
  }

 private:
  // The right operands for 16 keys and 32 elements of the head.
  struct Pair {
    Tile<Operand> tiles[2];
  };

  // Keeps the choice of FP8 format out of the unrolled loops, where their speed matters.
  template <typename Visitor>
  JK_DEVICE static void VisitFp8(const TiledArgs& args, Visitor visit) {
    if constexpr (F::kInterleaved) {
      if (args.cache.dtype == DType::kFp8Fnuz) return visit(Fp8Fnuz{});
    }
    visit(Fp8{});
  }

  template <Side kSide, typename Matrix>
  JK_DEVICE static Tile<Operand> LoadOne(const TiledArgs& args, Matrix from, int row, int column) {
    if constexpr (F::kFp8) {
      const bool fnuz = args.cache.dtype == DType::kFp8Fnuz;
      return from.template LoadWidened<kSide>(row, column, [&](Fp8 x) {
        const uint32_t pair =
            fnuz ? WidenPair<Fp8Fnuz, 0, 1>(x.bits) : WidenPair<Fp8, 0, 1>(x.bits);
        return UnpackPair<Float16>(pair).x;
      });
    } else if constexpr (F::kFloat32) {
      return from.template LoadWidened<kSide>(row, column, [](Stored x) { return ToFloat(x); });
    } else {
      return from.template Load<kSide>(row, column);
    }
  }

  template <Side kSide, typename Kind>
  JK_DEVICE static Pair LoadRows(const TiledArgs& args, Kind, Rows from, int key, int d) {
    if constexpr (F::kInterleaved) {
      const Tile<Float16> bytes = from.template LoadBits<Float16, kSide>(key, d);
      Pair pair;
#pragma unroll
      for (int i = 0; i < kLanePairs; ++i) {
        pair.tiles[0].pairs[i] = WidenPair<Kind, 0, 2>(bytes.pairs[i]);
        pair.tiles[1].pairs[i] = WidenPair<Kind, 1, 3>(bytes.pairs[i]);
      }
      return pair;
    } else {
      return {{LoadOne<kSide>(args, from, key, d), LoadOne<kSide>(args, from, key, d + kTile)}};
    }
  }

  template <typename Kind>
  JK_DEVICE static Pair LoadColumns(const TiledArgs& args, Kind, Columns from, int key, int d) {
    if constexpr (F::kInterleaved) {
      Pair pair;
#pragma unroll
      for (int i = 0; i < 2 * kLanePairs; ++i) {
        const int odd = i % 2, e = i - odd;
        const char* at = from.Within(d + odd, key, 2 * TileRow(RowSlot(e)), TileColumn(e));
        pair.tiles[odd].pairs[i / 2] =
            WidenPair<Kind, 0, 1>(*reinterpret_cast<const uint16_t*>(at));
      }
      return pair;
    } else {
      return {{LoadOne<Side::kRight>(args, from, d, key),
               LoadOne<Side::kRight>(args, from, d + kTile, key)}};
    }
  }

  template <typename LoadValues>
  JK_DEVICE void Accumulate(LoadValues load) {
#pragma unroll
    for (int n = 0; n < kKeyTiles; ++n) {
      Tile<Operand> weights[kRowTiles];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) weights[m] = ToTile<Operand>(scores[m][n]);
#pragma unroll
      for (int t = 0; t < kDimTiles; t += 2) {
        const Pair right = load(n * kTile, t * kTile);
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          Mma(out[i % kRowTiles][t + i / kRowTiles], weights[i % kRowTiles],
              right.tiles[i / kRowTiles]);
        }
      }
    }
  }
};

}  // namespace jk::gpu
