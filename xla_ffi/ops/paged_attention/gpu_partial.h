// Attention over some of a row's keys, and how such parts add up.
#pragma once

#include "attention/gpu_softmax.h"

namespace jk::gpu {

// An output row that is not yet normalised: the values, then the Normalizer, then padding.
template <int kDim>
constexpr int kPartialFloats = kDim + kPartialPadding;

// Four elements of a partial row.
template <typename F>
struct Partial {
  Floats<4> values = Splat<4>(0);
  Normalizer sums = {-Infinity(), 0};

  JK_DEVICE static Partial Read(const float* row, int d) {
    const Floats<2> sums = Load<2>(row + F::kDim);
    return {Load<4>(row + d), {sums[0], sums[1]}};
  }

  JK_DEVICE void Write(float* row, int d) const {
    Store<4>(row + d, values);
    if (d == 0) Store<2>(row + F::kDim, Floats<2>{{sums.peak, sums.total}});
  }

  JK_DEVICE void Add(const Partial& other) {
    const float old_peak = sums.peak;
    sums.peak = fmaxf(old_peak, other.sums.peak);
    const float a = FastExp2(old_peak - sums.Base()), b = FastExp2(other.sums.peak - sums.Base());
    sums.total = a * sums.total + b * other.sums.total;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = a * values[i] + b * other.values[i];
  }

  JK_DEVICE void Finish(const TiledArgs& args, int token, int head, int d) {
    if (args.starts && sums.peak == UnfinishedLse()) {
      if (d == 0) args.lse[token * args.heads + head] = UnfinishedLse();
      return;
    }
    float factor = sums.Reciprocal(args.sinks, head);
    if (F::kFp8) factor *= args.cache.v.Scale(args.by_group.Quotient(head));
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = sums.total == 0 ? 0 : values[i] * factor;
    StoreOutput<F>(args, token * args.heads + head, d, values);
    if (d == 0) args.lse[token * args.heads + head] = sums.Lse();
  }
};

// The sum of the rows at `address(piece)`, for pieces from `first` up to `end`, `stride` apart.
template <typename F, typename Address>
JK_DEVICE Partial<F> SumPartials(int first, int end, int stride, int d, Address address) {
  constexpr int kLoadsInFlight = 8;
  Partial<F> sum;
  for (; first < end; first += stride * kLoadsInFlight) {
    Partial<F> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int piece = first + i * stride;
      if (piece < end) loaded[i] = Partial<F>::Read(address(piece), d);
    }
#pragma unroll
    for (const Partial<F>& partial : loaded) sum.Add(partial);
  }
  return sum;
}

// For blocks in which some rows hide keys that others see. The mark survives Partial::Add.
template <int kTiles>
JK_DEVICE void MarkSpoiltRows(TileSoftmax& softmax, Accumulator (&out)[kTiles]) {
  const RowFactors spoilt = Spoilt(out);
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    if (spoilt.of[r] != 0) softmax.rows[r].peak = UnfinishedLse();
  }
}

// Stores the first `count` of a warp's 16 rows.
template <typename F>
JK_DEVICE void StorePartialRows(float* rows, int count, TileSoftmax softmax,
                                const Accumulator (&out)[F::kDim / kTile]) {
  const auto store = [&](int r, int d, float x, float y) {
    if (TileRow(r) < count) {
      Store<2>(rows + TileRow(r) * kPartialFloats<F::kDim> + d, Floats<2>{{x, y}});
    }
  };
  softmax.Reduce();
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    if (TileColumn(0) == 0) store(r, F::kDim, softmax.rows[r].peak, softmax.rows[r].total);
  }
#pragma unroll
  for (int t = 0; t < F::kDim / kTile; t += 2) {
    ForOutputPairs<F::kInterleaved>(
        out[t], out[t + 1], [&](int r, int d, float x, float y) { store(r, t * kTile + d, x, y); });
  }
}

}  // namespace jk::gpu
