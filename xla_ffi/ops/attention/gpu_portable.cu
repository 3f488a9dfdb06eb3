// Dense attention's passes on any GPU. A block's warps own rows, and share the tiles that they walk
// along; the next step's tiles arrive while this one's are multiplied.
#include "gpu/row_copy.h"
#include "ops/attention/gpu_pass.h"

namespace jk::gpu {
namespace {

template <typename T>
constexpr int kWidestDim = 512 / sizeof(T);

template <typename T, int kDim, Pass kPass>
struct Shape {
  static constexpr bool kForward = kPass == Pass::kOutput, kByKey = kPass == Pass::kKeyGrads;
  // The widest kernel takes every size: it skips what a head lacks, and takes a larger one in
  // slices.
  static constexpr bool kAnyDim = kDim == kWidestDim<T>;
  static constexpr int kHeld = kForward ? 1 : 2, kSums = kByKey ? 2 : 1;
  static constexpr int kSumDim = kByKey ? Min(kDim, 128) : kDim, kRowBytes = kDim * sizeof(T);

  // As many rows, and then columns, as the registers and the shared memory allow.
  static constexpr int kFitRows = (kWarpSize == 32 ? 64 : 32) * 1024 / (kHeld * kRowBytes);
  static constexpr int kRowTiles = kAnyDim || kSums * kSumDim > 128 || kFitRows < 128 ? 1 : 2;
  static constexpr int kRows = Min(4 * kRowTiles * kTile, kFitRows);
  static constexpr int kThreads = kRows / (kRowTiles * kTile) * kWarpSize;
  static constexpr int kStages = kWarpSize == 32 ? 2 : 1;  // AMD's copies are not asynchronous.
  static constexpr int Bytes(int columns) {
    return kHeld * kRows * kRowBytes +
           kStages * (2 * columns * kRowBytes + (kByKey ? sizeof(CellStatistics) : 0));
  }
  static constexpr int Columns(int most) {
    const int floats = kRowTiles * (kSums * kSumDim + kHeld * most);
    const bool fits = floats <= 384 && Bytes(most) <= kPortableSharedBytes;
    return fits || most == kTile ? most : Columns(most / 2);
  }
  static constexpr int kColumns = Columns(std::is_same_v<T, float> ? kTile : kCell);
  static_assert(Bytes(kColumns) <= kPortableSharedBytes);
};

// MI200 takes a float16 operand below 2^-14 for zero. So on AMD, each row of a backward pass is
// multiplied by a power of two that keeps its largest element so far near the top of that range.
template <typename T>
struct RowLift {
  static constexpr bool kNeeded = kWarpSize == 64 && std::is_same_v<T, Float16>;
  RowFactors lifts = RowFactors::All(0x1p60f);

  template <int kTiles, int kSumTiles>
  JK_DEVICE void Apply(Accumulator (&tiles)[kTiles], Accumulator (&sums)[kSumTiles]) {
    if constexpr (kNeeded) {
      RowFactors peaks = {}, changes;
      ForElements(tiles, [&](float& x, int r, int) { peaks.of[r] = fmaxf(peaks.of[r], fabsf(x)); });
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        const float power = BitCast<float>(BitCast<uint32_t>(RowMax(peaks.of[r])) & 0x7f800000);
        const float lift = power * lifts.of[r] > 0x1p14f ? 0x1p14f / power : lifts.of[r];
        changes.of[r] = lift / lifts.of[r], lifts.of[r] = lift;
      }
      changes.Spend(sums);
      RowFactors(lifts).Spend(tiles);
    }
  }

  JK_DEVICE RowFactors Undone(float factor) const {
    RowFactors factors = RowFactors::All(factor);
    for (int r = 0; kNeeded && r < kLaneRows; ++r) factors.of[r] /= lifts.of[r];
    return factors;
  }
};

template <typename T, int kDim, Pass kPass>
class Block {
  using S = Shape<T, kDim, kPass>;
  static constexpr int kRowTiles = S::kRowTiles, kColumnTiles = S::kColumns / kTile;
  static constexpr int kSumTiles = S::kSumDim / kTile;
  using Held = SharedMatrix<T, S::kRows, kDim>;
  using Walked = SharedMatrix<T, S::kColumns, kDim>;
  using Products = Accumulator[kRowTiles][kColumnTiles];

 public:
  JK_DEVICE Block(const PassArgs& args, const Item& item, int first_row, int first_d)
      : args_(args), item_(item), first_row_(first_row), first_d_(first_d) {}

  JK_DEVICE void Run() {
    const int first_cell = (first_row_ - item_.first_row) / kCell;
    const uint32_t wanted = S::kRows > kCell ? ~0u : kAllFlags << first_cell * kFlagBits;
    Walk<S::kColumns> walk(item_);
    Step step = walk.Next(args_.sight, wanted);
    if (Slices() == 1 && step.flags) CopyWalked(step, 0, 0);
    Start();
    if (Slices() == 1) CopyHeld(0);
#pragma unroll 1
    for (int stage = 0; step.flags; stage = (stage + 1) % S::kStages) {
      const Step next = walk.Next(args_.sight, wanted);
      const bool copies = Slices() == 1 && next.flags;
      AwaitCopies();
      if (S::kStages > 1 && copies) CopyWalked(next, 1 - stage, 0);
      Take(step, stage);
      if (S::kStages == 1 && copies) __syncthreads(), CopyWalked(next, 0, 0);
      step = next;
    }
    CommitCopies();
    WaitForCopies<0>();
    Finish();
  }

 private:
  JK_DEVICE int Slices() const {
    return S::kAnyDim ? CeilDiv(Max(args_.walked[0].dim, args_.walked[1].dim), kDim) : 1;
  }
  JK_DEVICE static int WarpRow() { return threadIdx.x / kWarpSize * kRowTiles * kTile; }
  JK_DEVICE int FirstRow(int m) const { return first_row_ + WarpRow() + m * kTile; }

  JK_DEVICE static Held HeldTile(int i) { return {DynamicShared<char>() + i * Held::kBytes}; }
  JK_DEVICE static Held OwnRows(int i) {
    return {HeldTile(i).data + WarpRow() * Held::kPanelWidth};
  }
  JK_DEVICE static Walked WalkedTile(int stage, int i) {
    return {HeldTile(S::kHeld).data + (2 * stage + i) * Walked::kBytes};
  }
  JK_DEVICE static CellStatistics& Statistics(int stage) {
    return reinterpret_cast<CellStatistics*>(WalkedTile(S::kStages, 0).data)[stage];
  }

  // Rows and elements beyond the array arrive as zeros.
  template <typename Matrix>
  JK_DEVICE void Copy(Matrix to, const HeadArray& from, int head, int token, int first_d) const {
    using Lanes = RowCopy<Matrix, S::kThreads>;
    const Lanes lanes(threadIdx.x);
    if (!lanes.Active()) return;
    const int d = first_d + lanes.byte / int{sizeof(T)};
    const T* row = from.Row<T>(item_.batch, token + lanes.first_row, head) + d;
#pragma unroll
    for (int pass = 0; pass < Lanes::kPasses; ++pass, row += Lanes::kRowsPerPass * from.Stride()) {
#pragma unroll
      for (int panel = 0; panel < Lanes::kPanels; ++panel) {
        const int offset = panel * Matrix::kPanelWidth / sizeof(T);
        const bool inside = token + lanes.Row(pass) < from.tokens && d + offset < from.dim;
        CopyChunkAsync(lanes.Target(to, pass, panel), row + offset, inside ? kChunkBytes : 0);
      }
    }
  }

  JK_DEVICE void CopyHeld(int first_d) const {
#pragma unroll 1
    for (int i = 0; i < S::kHeld; ++i) {
      Copy(HeldTile(i), args_.held[i], item_.head, first_row_, first_d);
    }
  }

  JK_DEVICE void CopyWalked(const Step& step, int stage, int first_d) const {
    const int head = args_.WalkedHead<kPass>(step.query_head);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Copy(WalkedTile(stage, i), args_.walked[i], head, step.column, first_d);
    }
    if (S::kByKey && threadIdx.x < sizeof(CellStatistics) / kChunkBytes) {
      const auto* from = reinterpret_cast<Chunk*>(args_.Statistics(item_.batch, head, step.column));
      CopyChunkAsync(reinterpret_cast<Chunk*>(&Statistics(stage)) + threadIdx.x, from + threadIdx.x,
                     kChunkBytes);
    }
  }

  JK_DEVICE static void AwaitCopies() {
    CommitCopies();
    WaitForCopies<0>();
    __syncthreads();
  }

  // body(d) for each tile of a slice that holds any of the `dim` elements left in the head.
  template <typename Body>
  JK_DEVICE static void ForDims(int dim, Body body) {
    if constexpr (std::is_same_v<T, float>) {  // Each of its products is long already.
#pragma unroll 1
      for (int d = 0; d < Min(dim, kDim); d += 2 * kTile) body(d), body(d + kTile);
    } else {
#pragma unroll
      for (int first = 0; first < kDim; first += 4 * kTile) {
        if (S::kAnyDim && first >= Max(dim, 128)) break;
#pragma unroll
        for (int d = 0; d < 4 * kTile; d += kTile) body(first + d);
      }
    }
  }

  JK_DEVICE void Start() {
    if constexpr (S::kForward) {
      for (TileSoftmax& softmax : softmax_) softmax.Reset(false);
    } else if constexpr (!S::kByKey) {
      Accumulator dots[kRowTiles] = {};
#pragma unroll 1
      for (int first_d = 0; first_d < Slices() * kDim; first_d += kDim) {
        Copy(HeldTile(0), args_.out, item_.head, first_row_, first_d);
        Copy(HeldTile(1), args_.held[1], item_.head, first_row_, first_d);
        AwaitCopies();
        ForDims(args_.out.dim - first_d, [&](int d) {
#pragma unroll
          for (int m = 0; m < kRowTiles; ++m) {
            Mma(dots[m], OwnRows(1).template Load<Side::kLeft>(m * kTile, d),
                OwnRows(0).template Load<Side::kRight>(m * kTile, d));
          }
        });
        __syncthreads();
      }
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        statistics_[m].Complete(dots[m], [&](int row) {
          return QueryStatistics::Read(args_, item_.batch, item_.head, FirstRow(m) + row);
        });
        if (first_d_ == 0) statistics_[m].Write(args_, item_.batch, item_.head, FirstRow(m));
      }
    }
  }

  // products += held · walkedᵀ
  JK_DEVICE void Multiply(Products& products, int i, int stage, int first_d) const {
    ForDims(args_.walked[i].dim - first_d, [&](int d) {
      Tile<T> left[kRowTiles];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m)
        left[m] = OwnRows(i).template Load<Side::kLeft>(m * kTile, d);
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
        const Tile<T> right = WalkedTile(stage, i).template Load<Side::kRight>(n * kTile, d);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) Mma(products[m][n], left[m], right);
      }
    });
  }

  // sums += left · walked
  JK_DEVICE void Accumulate(int sum, int i, int stage, Products& left) {
    const int skipped =
        S::kAnyDim && Slices() == 1 ? first_d_ * sizeof(T) / Walked::kPanelWidth : 0;
    const Walked walked = {WalkedTile(stage, i).data + skipped * Walked::kPanelBytes};
    Tile<T> tiles[kRowTiles][kColumnTiles];
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if constexpr (!S::kForward) lifts_[sum][m].Apply(left[m], sums_[sum][m]);
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) tiles[m][n] = ToTile<T>(left[m][n]);
    }
    constexpr int kRun = S::kAnyDim ? 4 : kSumTiles;
#pragma unroll
    for (int first = 0; first < kSumTiles; first += kRun) {
      if (S::kAnyDim && first_d_ + first * kTile >= args_.walked[i].dim) break;
#pragma unroll
      for (int j = 0; j < kColumnTiles * kRun; ++j) {
        const int n = j / kRun, t = first + j % kRun;
        const Tile<T> right = walked.template Load<Side::kRightTransposed>(n * kTile, t * kTile);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) Mma(sums_[sum][m][t], tiles[m][n], right);
      }
    }
  }

  JK_DEVICE void Take(const Step& step, int stage) {
    const uint32_t cell = step.Cell((FirstRow(0) - item_.first_row) / kCell);
    if (!S::kAnyDim && !cell) return;  // The widest blocks lie in one cell, which they see.
    const bool cut = cell != kSeen;
    Visibility visible[kRowTiles] = {};
#pragma unroll
    for (int m = 0; cut && m < kRowTiles; ++m) {
      visible[m] = args_.sight.Visible(item_, step.query_head, FirstRow(m), step.column, cell);
    }

    Products scores = {}, weight_grads = {};
    const auto copy_slice = [&](int first_d, bool held) {
      __syncthreads();
      if (held) CopyHeld(first_d);
      CopyWalked(step, stage, first_d);
      AwaitCopies();
    };
#pragma unroll 1
    for (int first_d = 0; first_d < Slices() * kDim; first_d += kDim) {
      if (Slices() > 1) copy_slice(first_d, true);
      Multiply(scores, 0, stage, first_d);
      if constexpr (!S::kForward) Multiply(weight_grads, 1, stage, first_d);
    }
    if (Slices() > 1) copy_slice(first_d_, false);

    if constexpr (S::kForward) {
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        AbsorbProducts<T>(args_, scores[m], cut, &visible[m], softmax_[m]);
        softmax_[m].Rescale(sums_[0][m]);
      }
      Accumulate(0, 1, stage, scores);
    } else {
      Products weights;
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        const auto differentiate = [&](auto bases, auto shifts) {
          RecomputeWeights<T>(
              args_, scores[m], cut, visible[m], bases, [&](int n, Accumulator tile) {
                weights[m][n] = tile;
                scores[m][n] = ScoreGrads(scores[m][n], weight_grads[m][n], shifts(n));
              });
        };
        if constexpr (S::kByKey) {
          const int first = step.column % kCell;
          const CellStatistics& columns = Statistics(stage);
          differentiate(ByColumn{columns.bases + first}, ByColumn{columns.shifts + first});
        } else {
          differentiate(statistics_[m].bases, statistics_[m].shifts);
        }
      }
      if constexpr (S::kByKey) Accumulate(1, 1, stage, weights);
      Accumulate(0, 0, stage, scores);
    }
  }

  JK_DEVICE void Finish() const {
#pragma unroll
    for (int j = 0; j < S::kSums * kRowTiles; ++j) {
      const int i = j / kRowTiles, m = j % kRowTiles;
      if constexpr (S::kForward) {
        StoreAttention<T>(args_, item_.batch, item_.head, FirstRow(m), first_d_, softmax_[m],
                          sums_[0][m]);
      } else {
        StoreSums<T>(args_.sums[i], item_.batch, item_.head, FirstRow(m), first_d_, sums_[i][m],
                     lifts_[i][m].Undone(i == 0 ? args_.scale : 1));
      }
    }
  }

  const PassArgs& args_;
  const Item item_;
  const int first_row_, first_d_;
  Accumulator sums_[S::kSums][kRowTiles][kSumTiles] = {};
  TileSoftmax softmax_[kRowTiles];
  RowStatistics statistics_[kRowTiles];
  RowLift<T> lifts_[S::kSums][kRowTiles];
};

// An item has a block for each part of its rows, and for each slice of the sums' width.
template <typename T, int kDim, Pass kPass>
__global__ void __launch_bounds__((Shape<T, kDim, kPass>::kThreads))
    PassKernel(const JK_GRID_CONSTANT PassArgs args, unsigned sum_slices) {
  using S = Shape<T, kDim, kPass>;
  constexpr int kParts = kItemRows / S::kRows;
  const unsigned part = S::kAnyDim ? blockIdx.x / sum_slices : blockIdx.x;
  const Item item = args.sight.items[part / kParts];
  const int first_row = item.first_row + part % kParts * S::kRows;
  if (first_row / kCell * kCell >= args.sight.rows) return;
  const int first_d = S::kAnyDim ? blockIdx.x % sum_slices * S::kSumDim : 0;
  Block<T, kDim, kPass>(args, item, first_row, first_d).Run();
}

template <typename T, int kDim, Pass kPass>
void LaunchPass(const Device& device, const PassArgs& args) {
  using S = Shape<T, kDim, kPass>;
  const unsigned slices = CeilDiv(Max(args.sums[0].dim, args.sums[1].dim), S::kSumDim);
  const int64_t blocks = int64_t{args.sight.Items()} * (kItemRows / S::kRows) * slices;
  Launch(PassKernel<T, kDim, kPass>, {Blocks(blocks, 1), S::kThreads, S::Bytes(S::kColumns)},
         device, args, slices);
}

}  // namespace

template <Pass kPass>
void RunPortable(const Device& device, const PassArgs& args) {
  const int dim = Max(args.walked[0].dim, args.walked[1].dim);
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) == 2) {
      if (dim <= 64) return LaunchPass<T, 64, kPass>(device, args);
      if (dim <= 128) return LaunchPass<T, 128, kPass>(device, args);
    }
    LaunchPass<T, kWidestDim<T>, kPass>(device, args);
  });
}

template void RunPortable<Pass::kOutput>(const Device&, const PassArgs&);
template void RunPortable<Pass::kQueryGrad>(const Device&, const PassArgs&);
template void RunPortable<Pass::kKeyGrads>(const Device&, const PassArgs&);

}  // namespace jk::gpu
