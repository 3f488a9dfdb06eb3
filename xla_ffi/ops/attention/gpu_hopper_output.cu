// Dense attention's forward pass on Hopper.
#include "ops/attention/gpu_hopper.h"

namespace jk::gpu {

#if defined(JK_HOPPER_HOST)
namespace {

using namespace hopper;

// A step's softmax runs beside the product of the step before with its values. That holds across
// items too: the first step of one stores the result of the last, and so does the final empty job.
template <typename H>
struct OutputConsumer {
  using T = typename H::T;
  static constexpr int kColumns = H::kValueDim > 128 ? 64 : 128;
  using Shape = Tiles<T, Pass::kOutput, H::kHeadDim, H::kValueDim, kColumns, false>;

#if defined(JK_HOPPER_DEVICE)
  JK_DEVICE static void Run(const PassArgs& args, Shared<Shape>& shared, int warp) {
    constexpr int kCells = kColumns / kCell;
    const int group = warp / 4;
    const Turns turns{group};
    Accumulator sums[H::kValueDim / kTile] = {};
    Tile<T> weights[kColumns / kTile] = {};
    TileSoftmax softmax = {};
    int batch = 0, head = 0, first_row = 0;  // of the sums

    turns.Open();
    shared.first_ring.WaitForData(0);
#pragma unroll 1
    for (unsigned number = 0, item = ~0u;; ++number) {
      const Job job = shared.ReadJob(number);
      const bool first = job.marks & Job::kFirst, more = !(job.marks & Job::kNoMore);
      if (first && more) shared.held_ring.WaitForData(++item);

      // Before the first step, the sums are of whatever lies there, and are never stored.
      Accumulator scores[kColumns / kTile];
      turns.Await();
      StartScores(scores, shared.template Held<0>(item, group * kCell), shared.First(number));
      if (number > 0) shared.second_ring.WaitForData(number - 1);
      StartSums(sums, weights, shared.Second(number - 1));
      turns.End();

      const bool cut =
          job.step.Cell(group, 0) != kSeen || job.step.Cell(group, kCells - 1) != kSeen;
      Visibility visible[kCells];
      if (cut) {
#pragma unroll
        for (int i = 0; i < kCells; ++i) {
          visible[i] = args.sight.Visible(job, job.head, job.first_row + warp * kTile,
                                          job.step.column + i * kCell, job.step.Cell(group, i));
        }
      }
      WaitForProducts<1>();
      Pin(scores);
      shared.first_ring.ReleaseByLane(number);
      if (job.marks & Job::kLast) shared.held_ring.Release(item);
      const TileSoftmax finished = softmax;
      if (first) softmax.Reset(false);
      AbsorbProducts<T>(args, scores, cut, visible, softmax);

      // This wait is a loop, which also stops ptxas from moving the next one above the softmax.
      Pin(scores);
      if (more) shared.first_ring.WaitForData(number + 1);
      WaitForProducts<0>();
      Pin(sums);
      if (number > 0) shared.second_ring.Release(number - 1);
#pragma unroll
      for (int n = 0; n < kColumns / kTile; ++n) weights[n] = ToTile<T>(scores[n]);
      if (first) {
        if (number > 0) StoreAttention<T>(args, batch, head, first_row, 0, finished, sums);
        if (!more) break;
        Clear(sums);
        batch = job.batch, head = job.head, first_row = job.first_row + warp * kTile;
      } else {
        softmax.Rescale(sums);
      }
    }
    turns.Close();
  }
#endif
};

}  // namespace

bool OutputOnHopper(const Device& device, const PassArgs& args) {
  return VisitHeadShape(
      args, [&](auto shape) { return TryPass<OutputConsumer<decltype(shape)>>(device, args); });
}

#else

bool OutputOnHopper(const Device&, const PassArgs&) { return false; }

#endif

}  // namespace jk::gpu
