// Stores the rows of paged attention's result.
#pragma once

#include "attention/gpu_softmax.h"

namespace jk::gpu {

// Elements `at` to `at + 3` of the output, which must be in whole chunks.
template <typename F>
JK_DEVICE void StoreQuad(const TiledArgs& args, int64_t at, const Floats<4>& values) {
  if (F::kInterleaved && args.dtype == DType::kBFloat16) {
    Store<4>(static_cast<BFloat16*>(args.out) + at, values);
  } else {
    Store<4>(static_cast<typename F::Operand*>(args.out) + at, values);
  }
}

// Elements d to d + 3 of an output row, as far as they exist.
template <typename F>
JK_DEVICE void StoreOutput(const TiledArgs& args, int index, int d, const Floats<4>& values) {
  const int count = args.cache.value_dim - d;
  const int64_t at = int64_t{index} * args.cache.value_dim + d;
  if (args.whole_query_chunks && count > 0) return StoreQuad<F>(args, at, values);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) StoreElement(args.out, args.dtype, at + i, values[i]);
  }
}

// Calls body(row slot, d, x, y) for each of a lane's pairs of neighbouring output elements in the
// 32 columns that two tiles hold.
template <bool kInterleaved, typename Body>
JK_DEVICE void ForOutputPairs(const Accumulator& first, const Accumulator& second, Body body) {
#pragma unroll
  for (int e = 0; e < kLaneElements; e += 2) {
    const int r = RowSlot(e), c = TileColumn(e);
    if constexpr (kInterleaved) {
      body(r, 2 * c, first.x[e], second.x[e]);
      body(r, 2 * c + 2, first.x[e + 1], second.x[e + 1]);
    } else {
      body(r, c, first.x[e], first.x[e + 1]);
      body(r, c + kTile, second.x[e], second.x[e + 1]);
    }
  }
}

// Shared memory of a warp's own, through which its output is gathered into whole sectors.
using OutputStage = SharedMatrix<float, kTile, 2 * kTile>;

// NaN for each row with a value that is not finite, and 0 for the others. A weight of 0 times a
// masked value may be the cause, so such rows are redone.
template <int kTiles>
JK_DEVICE RowFactors Spoilt(Accumulator (&out)[kTiles]) {
  float zero[kLaneRows][4] = {};
  ForElements(out, [&](float& x, int r, int c) { zero[r][c / kTile % 4] += 0 * x; });
  RowFactors sums;
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    sums.of[r] = RowSum(zero[r][0] + zero[r][1] + zero[r][2] + zero[r][3]);
  }
  return sums;
}

// Normalises and stores the 16 rows from `first_row`, from column `first_d` on, and their lse.
template <typename F>
JK_DEVICE void StoreRows(const TiledArgs& args, const QueryBlock& block, int first_row,
                         TileSoftmax softmax, Accumulator (&out)[F::kDim / kTile],
                         OutputStage stage, int first_d = 0) {
  softmax.Reduce();
  const RowFactors poison = Spoilt(out);
  float factor[kLaneRows];
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const Normalizer sums = softmax.rows[r];
    const TiledArgs::Row row = args.Locate(block, first_row + TileRow(r));
    const bool spoilt = poison.of[r] != 0 && sums.total == sums.total && args.starts;
    factor[r] = sums.total == 0 ? 0 : sums.Reciprocal(args.sinks, row.head);
    if (F::kFp8 && sums.total != 0) factor[r] *= args.cache.v.Scale(block.kv_head);
    if (TileColumn(0) + first_d == 0 && first_row + TileRow(r) < block.rows) {
      args.lse[row.index] = spoilt ? UnfinishedLse() : sums.Lse();
    }
  }

  constexpr int kRowsPerPass = kWarpSize / 8, kPasses = kTile / kRowsPerPass;
  const int own_row = Lane() / 8, own_column = Lane() % 8 * 4;
  const int head_dim = args.cache.head_dim;
  int64_t starts[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = first_row + own_row + pass * kRowsPerPass;
    starts[pass] = int64_t{args.Locate(block, row).index} * head_dim + first_d + own_column;
  }
  const int rows = block.rows - first_row;
#pragma unroll
  for (int t = 0; t < F::kDim / kTile; t += 2) {
    SyncWarp();
    ForOutputPairs<F::kInterleaved>(out[t], out[t + 1], [&](int r, int d, float x, float y) {
      Store<2>(stage.At(TileRow(r), d), Floats<2>{{x * factor[r], y * factor[r]}});
    });
    SyncWarp();
    const int columns = head_dim - first_d - t * kTile;
    if (args.whole_query_chunks) {
      Floats<4> quads[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        quads[pass] = Load<4>(stage.At(own_row + pass * kRowsPerPass, own_column));
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (own_row + pass * kRowsPerPass < rows && own_column < columns) {
          StoreQuad<F>(args, starts[pass] + t * kTile, quads[pass]);
        }
      }
    } else {
#pragma unroll 1
      for (int i = Lane(); i < Min(rows, kTile) * 2 * kTile; i += kWarpSize) {
        const int row = i / (2 * kTile), d = i % (2 * kTile);
        const int64_t start =
            int64_t{args.Locate(block, first_row + row).index} * head_dim + first_d;
        if (d < columns)
          StoreElement(args.out, args.dtype, start + t * kTile + d, *stage.At(row, d));
      }
    }
  }
}

}  // namespace jk::gpu
