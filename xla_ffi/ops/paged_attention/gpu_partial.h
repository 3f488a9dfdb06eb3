// Attention over some of a row's keys, and how such parts add up.
#pragma once

#include "attention/gpu_output.h"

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
    const Normalizer::Blend blend = sums.Add(other.sums);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = blend(values[i], other.values[i]);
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

// Partial::Add for a warp's 16 rows, in a kernel that walks along the pieces of attention/pieces.h.
template <int kTiles>
struct PieceSums {
  Accumulator out[kTiles] = {};
  Normalizer rows[kLaneRows];

  JK_DEVICE PieceSums() {
#pragma unroll
    for (Normalizer& row : rows) row = {-Infinity(), 0};
  }

  // Leaves `piece` at zero.
  JK_DEVICE void Add(TileSoftmax softmax, Accumulator (&piece)[kTiles]) {
    softmax.Reduce();
    Normalizer::Blend blends[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) blends[r] = rows[r].Add(softmax.rows[r]);
#pragma unroll
    for (int i = 0; i < kTiles * kLaneElements; ++i) {
      const int t = i / kLaneElements, e = i % kLaneElements;
      out[t].x[e] = blends[RowSlot(e)](out[t].x[e], piece[t].x[e]), piece[t].x[e] = 0;
    }
  }

  // As StoreRows takes it, which adds up the lanes' totals.
  JK_DEVICE TileSoftmax Softmax() const {
    TileSoftmax softmax;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      softmax.rows[r] = {rows[r].peak, TileColumn(0) == 0 ? rows[r].total : 0};
    }
    return softmax;
  }
};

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
