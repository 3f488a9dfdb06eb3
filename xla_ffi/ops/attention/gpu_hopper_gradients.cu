// Dense attention's backward passes on Hopper.
#include "ops/attention/gpu_hopper.h"

namespace jk::gpu {

#if defined(JK_HOPPER_HOST)
namespace {

using namespace hopper;

// kScores sums Z_grad times the first walked tile: q_grad or k_grad. kValues sums v_grad.
template <typename H, Pass kPass, bool kScores, bool kValues>
struct GradientConsumer {
  using T = typename H::T;
  // The held rows stay in shared memory. In registers they would be 1% faster, but ptxas 13.0 may
  // overwrite a product's register operand that a loop still needs.
  using Shape = Tiles<T, kPass, H::kHeadDim, H::kValueDim, kCell, kScores>;

#if defined(JK_HOPPER_DEVICE)
  static constexpr int kHeadTiles = H::kHeadDim / kTile, kValueTiles = H::kValueDim / kTile;
  static constexpr int kColumnTiles = kCell / kTile;
  static constexpr bool kByKey = kPass == Pass::kKeyGrads;
  // With registers to spare, the next job is read while a step's last products run.
  static constexpr bool kReadsAhead = kScores * kHeadTiles + kValues * kValueTiles <= 8;

  const PassArgs& args;
  Shared<Shape>& shared;
  const int warp;
  unsigned number = 0, item = 0;
  Accumulator sums[kHeadTiles], value_sums[kValueTiles];
  RowStatistics statistics;

  JK_DEVICE static void Run(const PassArgs& args, Shared<Shape>& shared, int warp) {
    GradientConsumer consumer{args, shared, warp};
    shared.first_ring.WaitForData(0);
    while (consumer.TakeItem()) ++consumer.item;
  }

  JK_DEVICE int Group() const { return warp / 4; }

  JK_DEVICE bool TakeItem() {
    Job job = shared.ReadJob(number);
    if (job.marks & Job::kNoMore) return false;
    shared.held_ring.WaitForData(item);
    if constexpr (!kByKey) TakeOutput(job);

    Clear(sums), Clear(value_sums);
    if (kReadsAhead) job = shared.ReadJob(number);
#pragma unroll 1
    while (true) {
      if (!kReadsAhead) job = shared.ReadJob(number);
      const bool last = job.marks & Job::kLast;
      const auto read_ahead = [&] {
        if (!kReadsAhead || last) return;
        shared.first_ring.WaitForData(number + 1);
        job = shared.ReadJob(number + 1);
      };
      if (job.step.Cell(Group())) {
        StartStep(job);
        read_ahead();
        FinishStep();
      } else {
        shared.second_ring.WaitForData(number);
        shared.second_ring.Release(number);
        read_ahead();
      }
      if (last) break;
      shared.first_ring.ReleaseByLane(number++);
      if (!kReadsAhead) shared.first_ring.WaitForData(number);
    }
    shared.held_ring.ReleaseByLane(item);

    // Read again, since the steps have no registers to spare for it.
    job = shared.ReadJob(number);
    shared.first_ring.ReleaseByLane(number++);
    const int first_row = job.first_row + warp * kTile;
    if constexpr (kScores) {
      StoreSums<T>(args.sums[0], job.batch, job.head, first_row, 0, sums,
                   RowFactors::All(args.scale));
    }
    if constexpr (kValues) {
      StoreSums<T>(args.sums[1], job.batch, job.head, first_row, 0, value_sums, RowFactors::All(1));
    }
    shared.first_ring.WaitForData(number);
    return true;
  }

  // Completes the queries' statistics, from their rows of `out`.
  JK_DEVICE void TakeOutput(const Job& job) {
    const int row = warp % 4 * kTile;
    shared.second_ring.WaitForData(number);
    const typename Shape::template Walked<1> out{
        (Group() == 0 ? shared.First(number).data : shared.Second(number).data) + row * 128};
    const auto out_grad = shared.template Held<1>(item, warp * kTile);
    Accumulator dots = {};
#pragma unroll
    for (int t = 0; t < kValueTiles; ++t) {
      Mma(dots, out_grad.template Load<Side::kLeft>(0, t * kTile),
          out.template Load<Side::kRight>(0, t * kTile));
    }
    shared.first_ring.ReleaseByLane(number), shared.second_ring.ReleaseByLane(number);
    ++number;
    const CellStatistics& cell = shared.statistics[item % shared.kHelds * 2 + Group()];
    statistics.Complete(
        dots, [&](int r) { return QueryStatistics{cell.bases[row + r], cell.shifts[row + r]}; });
    statistics.Write(args, job.batch, job.head, job.first_row + warp * kTile);
    shared.first_ring.WaitForData(number);
  }

  JK_DEVICE void StartStep(const Job& job) {
    const uint32_t cell = job.step.Cell(Group());
    Accumulator scores[kColumnTiles], weight_grads[kColumnTiles];
    StartScores(scores, shared.template Held<0>(item, Group() * kCell), shared.First(number));
    shared.second_ring.WaitForData(number);
    if constexpr (kScores) {
      StartScores(weight_grads, shared.template Held<1>(item, Group() * kCell),
                  shared.Second(number));
    }
    Visibility visible;
    if (cell != kSeen) {
      visible = args.sight.Visible(job, job.step.query_head, job.first_row + warp * kTile,
                                   job.step.column, cell);
    }
    const auto [bases, shifts] = [&] {
      if constexpr (kByKey) {
        const CellStatistics& columns = shared.statistics[number % shared.kFirsts];
        return std::pair{ByColumn{columns.bases}, ByColumn{columns.shifts}};
      } else {
        return std::pair{statistics.bases, statistics.shifts};
      }
    }();

    WaitForProducts<kScores>();
    Pin(scores);
    Tile<T> weights[kColumnTiles], grads[kColumnTiles];
    RecomputeWeights<T>(args, scores, cell != kSeen, visible, bases,
                        [&](int n, const Accumulator& tile) { weights[n] = ToTile<T>(tile); });
    if constexpr (kValues) StartSums(value_sums, weights, shared.Second(number));
    if constexpr (kScores) {
      WaitForProducts<kValues>();
      Pin(weight_grads);
      if (!kValues) shared.second_ring.Release(number);
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
        grads[n] = ToTile<T>(ScoreGrads(scores[n], weight_grads[n], shifts(n)));
      }
      StartSums(sums, grads, shared.First(number));
    }
  }

  JK_DEVICE void FinishStep() {
    WaitForProducts<0>();
    if constexpr (kScores) Pin(sums);
    if constexpr (kValues) Pin(value_sums), shared.second_ring.Release(number);
  }
#endif
};

}  // namespace

bool GradientsOnHopper(const Device& device, const PassArgs& queries, const PassArgs& keys) {
  return VisitHeadShape(queries, [&](auto shape) {
    using H = decltype(shape);
    constexpr Pass kByKey = Pass::kKeyGrads;
    if (!TryPass<GradientConsumer<H, Pass::kQueryGrad, true, false>>(device, queries)) return false;
    if constexpr (H::kHeadDim <= 128) {
      return TryPass<GradientConsumer<H, kByKey, true, true>>(device, keys);
    } else {  // The registers cannot hold both sums.
      PassArgs values = keys;
      ++values.sight.claims;
      return TryPass<GradientConsumer<H, kByKey, true, false>>(device, keys) &&
             TryPass<GradientConsumer<H, kByKey, false, true>>(device, values);
    }
  });
}

#else

bool GradientsOnHopper(const Device&, const PassArgs&, const PassArgs&) { return false; }

#endif

}  // namespace jk::gpu
