// The three passes of dense attention on a GPU, and the arithmetic that their kernels share.
//
//   pass        holds        walks along    sums
//   kOutput     q            k, v           out += P v
//   kQueryGrad  q, out_grad  k, v           q_grad += Z_grad k
//   kKeyGrads   k, v         q, out_grad    k_grad += Z_gradᵀ q,  v_grad += Pᵀ out_grad
//
// Each row of a result is summed by one warp in one order, so the gradients need no atomics and
// repeat bit for bit. The price is that both backward passes compute P and Z_grad.
#pragma once

#include "attention/gpu_softmax.h"
#include "ops/attention/gpu_sight.h"

namespace jk::gpu {

enum class Pass { kOutput, kQueryGrad, kKeyGrads };

// [batches, tokens, heads, dim], with rows of whole 16-byte chunks.
struct HeadArray {
  void* data;
  int tokens, heads, dim;

  JK_DEVICE int64_t Stride() const { return int64_t{heads} * dim; }

  template <typename T>
  JK_DEVICE T* Row(int batch, int token, int head) const {
    return static_cast<T*>(data) + ((int64_t{batch} * tokens + token) * heads + head) * dim;
  }
};

struct PassArgs {
  DType dtype;
  Sight sight;
  HeadArray held[2], walked[2], sums[2], out;
  Divisor by_group;
  float scale, softcap;
  AnyFloats sinks;
  float* lse;
  const float* lse_grad;
  CellStatistics* statistics;  // [batches, query heads, query cells]

  JK_DEVICE CellStatistics* Statistics(int batch, int query_head, int query) const {
    const int64_t cells = CeilDiv(out.tokens, kCell);
    return statistics + (int64_t{batch} * out.heads + query_head) * cells + query / kCell;
  }

  template <Pass kPass>
  JK_DEVICE int WalkedHead(int query_head) const {
    return kPass == Pass::kKeyGrads ? query_head : by_group.Quotient(query_head);
  }
};

// The Hopper kernels return false if the GPU or the case is not one of theirs.
template <Pass kPass>
void RunPortable(const Device& device, const PassArgs& args);
bool OutputOnHopper(const Device& device, const PassArgs& args);
bool GradientsOnHopper(const Device& device, const PassArgs& queries, const PassArgs& keys);

template <int kTiles>
JK_DEVICE void Clear(Accumulator (&tiles)[kTiles]) {
  ForElements(tiles, [](float& x, int, int) { x = 0; });
}

// bfloat16's weights are rounded more coarsely than the hardware's tanh is.
template <typename T>
JK_DEVICE float Tanh(float x) {
  if constexpr (std::is_same_v<T, float>) return tanhf(x);
  if constexpr (std::is_same_v<T, BFloat16>) return RoughTanh(x);
  return 1 - FastDivide(2, FastExp2(x * (2 * kLog2E)) + 1);
}

// Takes in the products q·k of one step. `visible` has an entry for each cell, if any is `cut`.
template <typename T, int kTiles>
JK_DEVICE void AbsorbProducts(const PassArgs& args, Accumulator (&scores)[kTiles], bool cut,
                              const Visibility* visible, TileSoftmax& softmax) {
  RowFactors scale = RowFactors::All(args.scale * kLog2E);
  if (args.softcap > 0) {
    const float inner = FastDivide(args.scale, args.softcap);
    ForElements(scores, [&](float& x, int, int) { x = Tanh<T>(x * inner); });
    scale = RowFactors::All(args.softcap * kLog2E);
  } else if (!(scale.of[0] > 0)) {
    scale.Spend(scores);
  }
  if (cut) {
    ForElements(scores, [&](float& x, int r, int c) {
      x = visible[c / kCell].Has(r, c % kCell) ? x : -Infinity();
    });
  }
  softmax.Absorb(scores, scale);
}

// Stores a warp's 16 rows from `first_row`, from column `first_d` on, as far as they exist.
template <typename T, int kTiles>
JK_DEVICE void StoreSums(const HeadArray& to, int batch, int head, int first_row, int first_d,
                         const Accumulator (&sums)[kTiles], RowFactors factors) {
  const int own_d = first_d + (sizeof(T) == 2 ? QuadColumn() : TileColumn(0));
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const int row = first_row + TileRow(r);
    T* start = to.Row<T>(batch, Min(row, to.tokens - 1), head) + own_d;
    const int room = row < to.tokens ? to.dim - own_d : 0;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const auto pair = [&](int i) {
        const float* x = sums[t].x + 2 * (r + i * kLaneRows);
        return Floats<2>{{x[0] * factors.of[r], x[1] * factors.of[r]}};
      };
      if constexpr (sizeof(T) == 2) {
        const Packed<T, 4> quad = ToQuad<T>(Pack<T>(pair(0)).words[0], Pack<T>(pair(1)).words[0]);
        StoreIf(t * kTile < room, start, t * kTile, quad);
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int d = t * kTile + i * (kWarpSize == 32 ? 8 : 2);
          if (d < room) Store<2>(start + d, pair(i));
        }
      }
    }
  }
}

// Normalises and stores a warp's rows of the output, and their lse.
template <typename T, int kTiles>
JK_DEVICE void StoreAttention(const PassArgs& args, int batch, int head, int first_row, int first_d,
                              TileSoftmax softmax, const Accumulator (&sums)[kTiles]) {
  const HeadArray& out = args.out;
  softmax.Reduce();
  RowFactors factors;
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const Normalizer row = softmax.rows[r];
    const int query = first_row + TileRow(r);
    factors.of[r] = row.total == 0 ? 0 : row.Reciprocal(args.sinks, head);
    if (first_d + TileColumn(0) == 0 && query < out.tokens) {
      args.lse[(int64_t{batch} * out.tokens + query) * out.heads + head] = row.Lse();
    }
  }
  StoreSums<T>(out, batch, head, first_row, first_d, sums, factors);
}

// A query's statistics, but for the Σ out_grad · out that is still to be added to its shift.
struct QueryStatistics {
  float base, shift;

  JK_DEVICE static QueryStatistics Read(const PassArgs& args, int batch, int head, int query) {
    if (query >= args.out.tokens) return {Infinity(), 0};
    const int64_t at = (int64_t{batch} * args.out.tokens + query) * args.out.heads + head;
    const float lse = args.lse[at] * kLog2E, lse_grad = args.lse_grad ? args.lse_grad[at] : 0;
    if (lse == -Infinity()) return {Infinity(), 0};
    // A sink divides P by 2^lift. Beyond the limit P is negligible, and lse_grad's part would
    // overflow.
    constexpr float kMostLift = 60;
    float lift = 0;
    if (args.sinks) {
      const float lead = args.sinks[head] * kLog2E - lse;
      lift = lead > kMostLift ? kMostLift : log2f(1 + FastExp2(lead));
    }
    return {lse + lift, -lse_grad * FastExp2(lift)};
  }
};

// One number for each query, as tiles of scores need them: by row, or by column.
struct ByRow {
  RowFactors rows;

  JK_DEVICE Accumulator operator()(int) const {
    Accumulator tile;
#pragma unroll
    for (int e = 0; e < kLaneElements; ++e) tile.x[e] = rows.of[RowSlot(e)];
    return tile;
  }
};

struct ByColumn {
  const float* columns;

  JK_DEVICE Accumulator operator()(int t) const {
    Accumulator tile;
#pragma unroll
    for (int e = 0; e < kLaneElements; e += 2) {
      const Floats<2> pair = Load<2>(columns + t * kTile + TileColumn(e));
      tile.x[e] = pair[0], tile.x[e + 1] = pair[1];
    }
    return tile;
  }
};

// The statistics of a warp's 16 queries.
struct RowStatistics {
  ByRow bases, shifts;

  // `dots` is out_grad · outᵀ, and `read(row)` gives one of the 16 rows' QueryStatistics.
  template <typename Read>
  JK_DEVICE void Complete(const Accumulator& dots, Read read) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      float diagonal = 0;
#pragma unroll
      for (int e = 0; e < kLaneElements; ++e) {
        if (RowSlot(e) == r && TileColumn(e) == TileRow(r)) diagonal = dots.x[e];
      }
      const QueryStatistics query = read(TileRow(r));
      bases.rows.of[r] = query.base, shifts.rows.of[r] = query.shift + RowSum(diagonal);
    }
  }

  JK_DEVICE void Write(const PassArgs& args, int batch, int head, int first_row) const {
    if (TileColumn(0) != 0 || first_row / kCell * kCell >= args.out.tokens) return;
    CellStatistics& cell = *args.Statistics(batch, head, first_row);
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const int row = first_row % kCell + TileRow(r);
      cell.bases[row] = bases.rows.of[r], cell.shifts[row] = shifts.rows.of[r];
    }
  }
};

// Turns products q·k into P, which goes to `take(t, tile)`. What is left in `scores` is P times the
// slope of the soft cap.
template <typename T, int kTiles, typename Bases, typename Take>
JK_DEVICE void RecomputeWeights(const PassArgs& args, Accumulator (&scores)[kTiles], bool cut,
                                Visibility visible, Bases bases, Take take) {
  const auto run = [&](auto capped, auto masked) {
    const float inner = FastDivide(args.scale, args.softcap);
    const float outer = (capped ? args.softcap : args.scale) * kLog2E;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      Accumulator weights = bases(t);
#pragma unroll
      for (int e = 0; e < kLaneElements; ++e) {
        const float x = capped ? Tanh<T>(scores[t].x[e] * inner) : scores[t].x[e];
        float weight = FastExp2(fmaf(x, outer, -weights.x[e]));
        const int column = t * kTile + TileColumn(e) - TileColumn(0);
        if (masked && !visible.Has(RowSlot(e), column)) weight = 0;
        weights.x[e] = weight;
        scores[t].x[e] = capped ? weight * fmaf(-x, x, 1) : weight;
      }
      take(t, weights);
    }
  };
  const std::true_type yes;
  const std::false_type no;
  if (args.softcap > 0) {
    cut ? run(yes, yes) : run(yes, no);
  } else {
    cut ? run(no, yes) : run(no, no);
  }
}

// A tile of Z_grad, from what RecomputeWeights left.
JK_DEVICE Accumulator ScoreGrads(const Accumulator& weights, const Accumulator& weight_grads,
                                 Accumulator shifts) {
#pragma unroll
  for (int e = 0; e < kLaneElements; ++e) {
    shifts.x[e] = weights.x[e] * (weight_grads.x[e] - shifts.x[e]);
  }
  return shifts;
}

}  // namespace jk::gpu
