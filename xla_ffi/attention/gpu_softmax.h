// The online softmax of 16 rows, on accumulator tiles. Scores are kept in units of log 2.
//
// Exact attention needs the same bits from every kernel that inlines this. So no product that meets
// a sum is left for the compiler to fuse or not, and no row's arithmetic depends on another row.
#pragma once

#include "attention/gpu.h"
#include "gpu/shared_matrix.h"

namespace jk::gpu {

inline constexpr float kLn2 = 0.69314718056f;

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

// A factor for each of a lane's rows.
struct RowFactors {
  float of[kLaneRows];

  JK_DEVICE static RowFactors All(float factor) {
    RowFactors factors;
#pragma unroll
    for (float& x : factors.of) x = factor;
    return factors;
  }

  // Multiplies the factors in, which leaves them at 1.
  template <int kTiles>
  JK_DEVICE void Spend(Accumulator (&tiles)[kTiles]) {
    ForElements(tiles, [&](float& x, int r, int) { x *= of[r]; });
    *this = All(1);
  }
};

// What a softmax has summed: `total` is the sum of 2^(score - peak).
struct Normalizer {
  float peak, total;

  // Subtracted from scores. A row that has seen nothing must not give -inf - -inf.
  JK_DEVICE float Base() const { return peak == -Infinity() ? 0 : peak; }
  JK_DEVICE float Lse() const { return total == 0 ? -Infinity() : (peak + log2f(total)) * kLn2; }
  JK_DEVICE float Reciprocal(AnyFloats sinks, int head) const {
    return FastDivide(1, sinks ? total + FastExp2(fmaf(sinks[head], kLog2E, -peak)) : total);
  }

  // The factors that bring two sums to one peak.
  struct Blend {
    float own, other;

    JK_DEVICE float operator()(float a, float b) const { return fmaf(other, b, own * a); }
  };

  JK_DEVICE Blend Add(Normalizer other) {
    const float old_peak = peak;
    peak = fmaxf(old_peak, other.peak);
    const Blend blend{FastExp2(old_peak - Base()), FastExp2(other.peak - Base())};
    total = blend(total, other.total);
    return blend;
  }
};

struct TileSoftmax {
  Normalizer rows[kLaneRows];  // totals cover this lane's columns only, until Reduce
  RowFactors decay;

  JK_DEVICE void Reset(bool bad) {
#pragma unroll
    for (Normalizer& row : rows) row = {-Infinity(), bad ? NaN() : 0};
  }

  // Turns scores, which are still to be multiplied by the positive `scale`, into weights. A peak is
  // raised only when a score passes it by kHeadroom, which is rare after a row's first keys, and
  // leaves weights inside float16's range. MI200 takes float16 weights below 2^-14 for zero, so
  // AMD's peaks lie kLift under the highest score, and weights use the top of that range.
  template <int kTiles>
  JK_DEVICE void Absorb(Accumulator (&scores)[kTiles], RowFactors scale) {
    constexpr float kLift = kWarpSize == 64 ? 14 : 0, kHeadroom = kLift ? 15.5f : 6;
    constexpr float kHugePeak = 1 << 20;
    // Several chains for each row, since one would wait for each of its own steps.
    constexpr int kChains = Min(kTiles, 4);
    RowFactors peaks[kChains], &peak = peaks[0];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
#pragma unroll
      for (int e = 0; e < kLaneElements; ++e) {
        float& own = peaks[t % kChains].of[RowSlot(e)];
        own = t < kChains && e == 2 * RowSlot(e) ? scores[t].x[e] : fmaxf(own, scores[t].x[e]);
      }
    }
#pragma unroll
    for (int i = kLaneRows; i < kChains * kLaneRows; ++i) {
      peak.of[i % kLaneRows] =
          fmaxf(peak.of[i % kLaneRows], peaks[i / kLaneRows].of[i % kLaneRows]);
    }
    float base[kLaneRows];
    bool huge = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float highest = fmaf(RowMax(peak.of[r]), scale.of[r], 0);
      const bool raised = highest - rows[r].peak > kHeadroom;
      const float lowered = kLift && fabsf(highest) < kHugePeak ? highest - kLift : highest;
      decay.of[r] = raised ? FastExp2(rows[r].peak - lowered) : 1;
      if (raised) rows[r].peak = lowered;
      base[r] = rows[r].Base();
      huge |= fabsf(base[r]) > kHugePeak;
    }
    // The fused product below is exact and the peak is rounded. Here the gap would overflow.
    if (Ballot(huge)) {
      RowFactors early = RowFactors::All(1);
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        if (fabsf(base[r]) > kHugePeak) early.of[r] = scale.of[r], scale.of[r] = 1;
      }
      early.Spend(scores);
    }
    // Added one by one, small weights would be lost in the total of a long context.
    float sum[kLaneRows] = {};
    ForElements(scores, [&](float& x, int r, int) {
      sum[r] += x = FastExp2(fmaf(x, scale.of[r], -base[r]));
    });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) rows[r].total = fmaf(rows[r].total, decay.of[r], sum[r]);
  }

  // Brings sums weighted before the last Absorb to its peaks.
  template <int kTiles>
  JK_DEVICE void Rescale(Accumulator (&sums)[kTiles]) {
    if (Ballot(decay.of[0] != 1 || decay.of[kLaneRows - 1] != 1)) decay.Spend(sums);
  }

  JK_DEVICE void Reduce() {
#pragma unroll
    for (Normalizer& row : rows) row.total = RowSum(row.total);
  }
};

// Applies the soft cap, ALiBi and masks to the scores of the block's rows from `first_row`. If that
// needs no scale, it is left in `scale` for Absorb, which gets the product for nothing.
template <bool kPrecise, int kTiles>
JK_DEVICE void AdjustScores(const TiledArgs& args, const QueryBlock& block, int first_row,
                            int first_key, Accumulator (&scores)[kTiles], RowFactors& scale) {
  const bool masked = block.NeedsMask(first_key, kTiles * kTile);
  const bool positive = scale.of[0] > 0 && scale.of[kLaneRows - 1] > 0;
  if (!masked && !args.adjusts_scores && positive) return;

  if (args.softcap > 0 || args.slopes || !positive) scale.Spend(scores);
  if (args.softcap > 0) {
    const float cap = args.softcap * kLog2E, inverse = FastDivide(1, cap);
    ForElements(scores, [&](float& x, int, int) {
      // The quick form's error is 2e-7 of the cap, whatever x is.
      x = kPrecise ? cap * tanhf(x * inverse)
                   : cap - FastDivide(2 * cap, FastExp2(x * (2 * kLog2E * inverse)) + 1);
    });
  }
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
    ForElements(scores, [&](float& x, int r, int c) { x = fmaf(slope[r], distance[r] + c, x); });
  }
  if (masked) {
    int begin[kLaneRows], end[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      begin[r] = Max(args.FirstKey(rows[r].token, rows[r].position), block.begin) - key;
      end[r] = Min(args.EndKey(rows[r].position), block.end) - key;
    }
    ForElements(scores, [&](float& x, int r, int c) { x = c < end[r] ? x : -Infinity(); });
    if (first_key < block.clear_begin) {
      ForElements(scores, [&](float& x, int r, int c) { x = c >= begin[r] ? x : -Infinity(); });
    }
  }
}

}  // namespace jk::gpu
