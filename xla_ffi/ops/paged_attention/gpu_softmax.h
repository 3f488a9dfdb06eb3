// The online softmax of 16 rows, on accumulator tiles. Scores are kept in units of log 2.
#pragma once

#include "gpu/shared_matrix.h"
#include "ops/paged_attention/gpu.h"

namespace jk::gpu {

inline constexpr float kLog2E = 1.44269504089f, kLn2 = 0.69314718056f;

template <int kTiles, typename Body>
JK_DEVICE void ForElements(Accumulator (&tiles)[kTiles], Body body) {
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
#pragma unroll
    for (int e = 0; e < kLaneElements; ++e) {
      body(tiles[t].x[e], RowSlot(e), t * kTile + TileColumn(e) - TileColumn(0));
    }
  }
}

// What a softmax has summed: `total` is the sum of 2^(score - peak).
struct Normalizer {
  float peak, total;

  // Subtracted from scores. A row that has seen nothing must not give -inf - -inf.
  JK_DEVICE float Base() const { return peak == -Infinity() ? 0 : peak; }
  JK_DEVICE float Lse() const { return total == 0 ? -Infinity() : (peak + log2f(total)) * kLn2; }
  JK_DEVICE float Reciprocal(AnyFloats sinks, int head) const {
    return 1 / (sinks ? total + FastExp2(sinks[head] * kLog2E - peak) : total);
  }
};

struct TileSoftmax {
  Normalizer rows[kLaneRows];  // totals cover this lane's columns only, until Reduce

  JK_DEVICE void Reset(bool bad) {
#pragma unroll
    for (Normalizer& row : rows) row = {-Infinity(), bad ? NaN() : 0};
  }

  // Turns scores into weights. What has been accumulated so far must be multiplied by `decay`.
  template <int kTiles>
  JK_DEVICE void Absorb(Accumulator (&scores)[kTiles], float (&decay)[kLaneRows]) {
    float peak[kLaneRows], base[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) peak[r] = rows[r].peak;
    ForElements(scores, [&](float& x, int r, int) { peak[r] = fmaxf(peak[r], x); });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float old_peak = rows[r].peak;
      rows[r].peak = RowMax(peak[r]);
      base[r] = rows[r].Base();
      decay[r] = FastExp2(old_peak - base[r]);
      rows[r].total *= decay[r];
    }
    ForElements(scores, [&](float& x, int r, int) { rows[r].total += x = FastExp2(x - base[r]); });
  }

  JK_DEVICE void Reduce() {
#pragma unroll
    for (Normalizer& row : rows) row.total = RowSum(row.total);
  }
};

template <int kTiles>
JK_DEVICE void ScaleRows(Accumulator (&tiles)[kTiles], const float (&factors)[kLaneRows]) {
  ForElements(tiles, [&](float& x, int r, int) { x *= factors[r]; });
}

// Applies the soft cap, ALiBi and masks to scaled scores of the block's rows from `first_row`.
template <bool kExact, int kTiles>
JK_DEVICE void AdjustScores(const TiledArgs& args, const QueryBlock& block, int first_row,
                            int first_key, Accumulator (&scores)[kTiles]) {
  if (args.softcap > 0) {
    const float cap = args.softcap * kLog2E, inverse = FastDivide(1, cap);
    ForElements(scores, [&](float& x, int, int) {
      // The quick form's error is 2e-7 of the cap, whatever x is.
      x = kExact ? cap * tanhf(x * inverse)
                 : cap - FastDivide(2 * cap, FastExp2(x * (2 * kLog2E * inverse)) + 1);
    });
  }
  const bool masked = block.NeedsMask(first_key, kTiles * kTile);
  if (!masked && !args.slopes && !args.segments) return;

  const int key = first_key + TileColumn(0);
  TiledArgs::Row rows[kLaneRows];
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) rows[r] = args.Locate(block, first_row + TileRow(r));
  if (args.slopes) {
    float slope[kLaneRows], distance[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      slope[r] = args.slopes[rows[r].head] * kLog2E;
      distance[r] = key - rows[r].position;
    }
    ForElements(scores, [&](float& x, int r, int c) { x += slope[r] * (distance[r] + c); });
  }
  if (masked) {
    int begin[kLaneRows], end[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      begin[r] = Max(args.FirstKey(rows[r].position), block.begin) - key;
      end[r] = Min(args.EndKey(rows[r].position), block.end) - key;
    }
    ForElements(scores, [&](float& x, int r, int c) {
      if (c < begin[r] || c >= end[r]) x = -Infinity();
    });
  }
  if (args.segments) {
    const int32_t* ids = args.segments + block.first_token + key;
    int own[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) own[r] = args.segments[rows[r].token];
    ForElements(scores, [&](float& x, int r, int c) {
      if (key + c < block.end && ids[c] != own[r]) x = -Infinity();
    });
  }
}

JK_DEVICE void StoreElement(void* to, DType dtype, int64_t i, float x) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(to)[i] = x;
  } else {
    static_cast<uint16_t*>(to)[i] =
        dtype == DType::kFloat16 ? PackPair<Float16>(x, x) : PackPair<BFloat16>(x, x);
  }
}

// Elements d to d + 3 of an output row.
template <typename F>
JK_DEVICE void StoreOutput(const TiledArgs& args, int index, int d, const Floats<4>& values) {
  const int head_dim = args.cache.head_dim;
  const int64_t at = int64_t{index} * head_dim + d;
  const auto store = [&](auto* out) {
    if (args.whole_query_chunks) return Store<4>(out + at, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (d + i < head_dim) Store<1>(out + at + i, Floats<1>{{values[i]}});
    }
  };
  if (d >= head_dim) return;
  if (F::kInterleaved && args.dtype == DType::kBFloat16) {
    store(static_cast<BFloat16*>(args.out));
  } else {
    store(static_cast<typename F::Operand*>(args.out));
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

// Normalises and stores the 16 rows from `first_row`, and their lse.
template <typename F>
JK_DEVICE void StoreRows(const TiledArgs& args, const QueryBlock& block, int first_row,
                         TileSoftmax softmax, Accumulator (&out)[F::kDim / kTile],
                         OutputStage stage) {
  softmax.Reduce();
  float factor[kLaneRows], zero[kLaneRows] = {};
  // A weight of 0 times a masked value that is not finite spoils a row. Such rows are redone.
  ForElements(out, [&](float& x, int r, int) { zero[r] += 0 * x; });
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const Normalizer sums = softmax.rows[r];
    const TiledArgs::Row row = args.Locate(block, first_row + TileRow(r));
    const bool spoilt = RowSum(zero[r]) != 0 && sums.total == sums.total && args.starts;
    factor[r] = sums.total == 0 ? 0 : sums.Reciprocal(args.sinks, row.head);
    if (F::kFp8 && sums.total != 0) factor[r] *= args.cache.v.Scale(block.kv_head);
    if (TileColumn(0) == 0 && first_row + TileRow(r) < block.rows) {
      args.lse[row.index] = spoilt ? UnfinishedLse() : sums.Lse();
    }
  }

  constexpr int kRowsPerPass = kWarpSize / 8, kPasses = kTile / kRowsPerPass;
  const int own_row = Lane() / 8, own_column = Lane() % 8 * 4;
  int indices[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = first_row + own_row + pass * kRowsPerPass;
    indices[pass] = row < block.rows ? args.Locate(block, row).index : -1;
  }
#pragma unroll
  for (int t = 0; t < F::kDim / kTile; t += 2) {
    SyncWarp();
    ForOutputPairs<F::kInterleaved>(out[t], out[t + 1], [&](int r, int d, float x, float y) {
      Store<2>(stage.At(TileRow(r), d), Floats<2>{{x * factor[r], y * factor[r]}});
    });
    SyncWarp();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Floats<4> values = Load<4>(stage.At(own_row + pass * kRowsPerPass, own_column));
      if (indices[pass] >= 0) StoreOutput<F>(args, indices[pass], t * kTile + own_column, values);
    }
  }
}

}  // namespace jk::gpu
