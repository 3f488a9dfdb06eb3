// What dense attention's Hopper kernels share. Each multiprocessor runs one block of three
// warpgroups. Two are consumers, with a cell of an item's rows each. In the third, one warp claims
// items and queues their steps, and three warps follow that queue, each filling one ring of tiles.
// None of them stops at the end of an item, so the next one's tiles are ready when it starts.
#pragma once

#include "gpu/pipeline_hopper.h"
#include "ops/attention/gpu_pass.h"

#if defined(JK_HOPPER_HOST)
namespace jk::gpu::hopper {

inline constexpr int kThreads = 3 * kGroupThreads, kConsumerWarps = 8;
inline constexpr int kTileBudget = 224 * 1024, kSharedBytes = kTileBudget + 3 * 1024;

// The tiles of a pass, and how many of each kind fit in shared memory.
template <typename Type, Pass kWhichPass, int kHeadDim, int kValueDim, int kStepColumns,
          bool kHoldsTwo>
struct Tiles {
  using T = Type;
  static constexpr Pass kPass = kWhichPass;
  static constexpr int kColumns = kStepColumns, kHeld = kHoldsTwo ? 2 : 1;
  template <int kIndex>
  using Held = SharedMatrix<T, kItemRows, kIndex == 0 ? kHeadDim : kValueDim>;
  template <int kIndex>
  using Walked = SharedMatrix<T, kColumns, kIndex == 0 ? kHeadDim : kValueDim>;
  static constexpr int kHeldBytes = Held<0>::kBytes + (kHoldsTwo ? Held<1>::kBytes : 0);

  // Of the two walked tiles (0 and 1), or of the held ones (2). Buffers go first where they matter
  // most.
  static constexpr int Stages(int ring) {
    const int bytes[] = {Walked<0>::kBytes, Walked<1>::kBytes, kHeldBytes};
    int stages[] = {2, 1, 1}, used = 2 * bytes[0] + bytes[1] + bytes[2];
    for (int next : {1, 2, 1, 0, 1, 0}) {
      if (used + bytes[next] > kTileBudget) continue;
      ++stages[next], used += bytes[next];
    }
    return stages[ring];
  }
};

struct Maps {
  CUtensorMap held[2], walked[2], out;
};

#if defined(JK_HOPPER_DEVICE)

// In kQueryGrad, an item's first job is no step: its walked tiles are the item's rows of `out`.
struct alignas(16) Job : Place {
  enum Mark : uint32_t { kFirst = 1, kLast = 2, kNoMore = 4 };

  uint32_t marks;
  Step step;
};

template <typename S>
struct Shared {
  static constexpr int kQueued = 4;
  static constexpr int kFirsts = S::Stages(0), kSeconds = S::Stages(1), kHelds = S::Stages(2);

  char helds[kHelds][S::kHeldBytes];
  char firsts[kFirsts][S::template Walked<0>::kBytes];
  char seconds[kSeconds][S::template Walked<1>::kBytes];
  // Those of each first tile's queries; or, in kQueryGrad, of the held queries.
  CellStatistics statistics[S::kPass == Pass::kKeyGrads ? kFirsts : 2 * kHelds];
  Job queue[kQueued], jobs[kFirsts];  // Consumers get each job with its first tile.
  Ring<kQueued> queue_ring;
  Ring<kHelds> held_ring;
  Ring<kFirsts> first_ring;
  Ring<kSeconds> second_ring;

  // From `row` on.
  template <int kIndex>
  JK_DEVICE typename S::template Held<kIndex> Held(unsigned item, int row = 0) {
    using First = typename S::template Held<0>;
    return {helds[item % kHelds] + kIndex * First::kBytes + row * First::kPanelWidth};
  }
  JK_DEVICE typename S::template Walked<0> First(unsigned job) { return {firsts[job % kFirsts]}; }
  JK_DEVICE typename S::template Walked<1> Second(unsigned job) {
    return {seconds[job % kSeconds]};
  }

  // The shuffles tell the compiler that all lanes agree, which keeps branches uniform.
  JK_DEVICE Job ReadJob(unsigned number) const {
    Job job = jobs[number % kFirsts];
    job.marks = Shuffle(job.marks, 0), job.step.flags = Shuffle(job.step.flags, 0);
    return job;
  }
};

template <typename S>
class Producer {
 public:
  JK_DEVICE Producer(const PassArgs& args, const Maps& maps, Shared<S>& shared)
      : args_(args), maps_(maps), shared_(shared) {}

  JK_DEVICE void Run(int warp) {
    if (warp == 0) {
      if (Lane() == 0) Schedule();
      return;
    }
    for (unsigned number = 0, item = 0;; ++number) {
      shared_.queue_ring.WaitForData(number);
      const Job job = shared_.queue[number % shared_.kQueued];
      shared_.queue_ring.ReleaseByLane(number);
      if (warp == 1 && Lane() == 0) LoadFirst(job, number);
      if (job.marks & Job::kNoMore) return;
      if (warp == 2 && Lane() == 0) LoadSecond(job, number);
      if (warp == 3 && job.marks & Job::kFirst) LoadHeld(job, item++);
    }
  }

 private:
  static constexpr bool kByKey = S::kPass == Pass::kKeyGrads, kOpens = S::kPass == Pass::kQueryGrad;

  JK_DEVICE void Schedule() {
    const Sight& sight = args_.sight;
    unsigned number = 0;
    const auto push = [&](const Job& job) {
      Barrier& filled = shared_.queue_ring.WaitForRoom(number);
      shared_.queue[number++ % shared_.kQueued] = job;
      filled.Arrive();
    };
    for (unsigned index = blockIdx.x; index < sight.Items();
         index = gridDim.x + atomicAdd(sight.claims, 1)) {
      const Item item = sight.items[index];
      Job job = {item, Job::kFirst};
      if (kOpens) push(job), job.marks = 0;
      // An item that sees nothing still has one step, with no flags, so that its zeros are stored.
      Walk<S::kColumns> walk(item);
      job.step = walk.Next(sight);
      do {
        const Step next = walk.Next(sight);
        if (!next.flags) job.marks |= Job::kLast;
        push(job);
        job.marks = 0, job.step = next;
      } while (job.step.flags);
    }
    push({{}, Job::kFirst | Job::kNoMore});
  }

  template <int kIndex, typename Matrix>
  JK_DEVICE void CopyWalked(Matrix to, const Job& job, Barrier& filled) const {
    const bool opening = kOpens && job.marks & Job::kFirst;
    CopyBoxes(to, opening ? maps_.out : maps_.walked[kIndex], job.batch,
              opening ? job.first_row + kIndex * kCell : job.step.column,
              opening ? job.head : args_.WalkedHead<S::kPass>(job.step.query_head), filled);
  }

  JK_DEVICE void LoadFirst(const Job& job, unsigned number) {
    Barrier& filled = shared_.first_ring.WaitForRoom(number);
    const unsigned slot = number % shared_.kFirsts;
    if (!(job.marks & Job::kNoMore)) {
      CopyWalked<0>(shared_.First(number), job, filled);
      if constexpr (kByKey) {
        CopyBulk(shared_.statistics + slot,
                 args_.Statistics(job.batch, job.step.query_head, job.step.column), filled);
      }
    }
    shared_.jobs[slot] = job;
    filled.Arrive();
  }

  JK_DEVICE void LoadSecond(const Job& job, unsigned number) {
    Barrier& filled = shared_.second_ring.WaitForRoom(number);
    CopyWalked<1>(shared_.Second(number), job, filled);
    filled.Arrive();
  }

  JK_DEVICE void LoadHeld(const Job& job, unsigned item) {
    Barrier& filled = shared_.held_ring.WaitForRoom(item);
    if (Lane() == 0) {
      CopyBoxes(shared_.template Held<0>(item), maps_.held[0], job.batch, job.first_row, job.head,
                filled);
      if constexpr (S::kHeld == 2) {
        CopyBoxes(shared_.template Held<1>(item), maps_.held[1], job.batch, job.first_row, job.head,
                  filled);
      }
    }
    if constexpr (kOpens) {
#pragma unroll 1
      for (int row = Lane(); row < kItemRows; row += kWarpSize) {
        const auto query = QueryStatistics::Read(args_, job.batch, job.head, job.first_row + row);
        CellStatistics& cell = shared_.statistics[item % shared_.kHelds * 2 + row / kCell];
        cell.bases[row % kCell] = query.base, cell.shifts[row % kCell] = query.shift;
      }
    }
    filled.Arrive();
  }

  const PassArgs& args_;
  const Maps& maps_;
  Shared<S>& shared_;
};

#endif  // JK_HOPPER_DEVICE

// A Consumer names its `Shape`, a Tiles, and has a static Run(args, shared, warp).
template <typename Consumer>
__global__ void __launch_bounds__(MaxThreads(kThreads), 1)
    PassKernel(const JK_GRID_CONSTANT PassArgs args, const JK_GRID_CONSTANT Maps maps) {
#if defined(JK_HOPPER_DEVICE)
  using S = typename Consumer::Shape;
  static_assert(sizeof(Shared<S>) <= kSharedBytes);
  auto& shared = AlignedShared<Shared<S>>();
  if (threadIdx.x == 0) {
    shared.queue_ring.Init(1, 3);
    shared.held_ring.Init(kWarpSize, kConsumerWarps);
    shared.first_ring.Init(1, kConsumerWarps);
    shared.second_ring.Init(1, kConsumerWarps);
    FenceShared();
  }
  __syncthreads();
  const int warp = Shuffle(threadIdx.x / kWarpSize, 0);
  if (warp < 4) {
    ShrinkRegisters<40>();
    Producer<S>(args, maps, shared).Run(warp);
  } else {
    GrowRegisters<232>();
    Consumer::Run(args, shared, warp - 4);
  }
#endif
}

template <typename Consumer>
bool TryPass(const Device& device, const PassArgs& args) {
  if (!CanRun(PassKernel<Consumer>)) return false;
  const auto map = [&](const HeadArray& array) {
    if (!array.data) return CUtensorMap{};
    return MapBoxes(array.data, args.sight.batches, array.tokens, array.heads, array.dim);
  };
  const Maps maps = {{map(args.held[0]), map(args.held[1])},
                     {map(args.walked[0]), map(args.walked[1])},
                     map(args.out)};
  const unsigned blocks = Min(args.sight.Items(), Multiprocessors());
  Launch(PassKernel<Consumer>, {blocks, kThreads, kSharedBytes}, device, args, maps);
  return true;
}

template <typename Type, int kHead, int kValue>
struct HeadShape {
  using T = Type;
  static constexpr int kHeadDim = kHead, kValueDim = kValue;
};

// Gives what `visit` gives for the smallest HeadShape that holds the call's, or false.
template <typename Visitor>
bool VisitHeadShape(const PassArgs& args, Visitor visit) {
  const auto of_type = [&](auto type) {
    using T = decltype(type);
    const int head = args.walked[0].dim, value = args.walked[1].dim;
    if (Max(head, value) <= 64) return visit(HeadShape<T, 64, 64>{});
    if (Max(head, value) <= 128) return visit(HeadShape<T, 128, 128>{});
    if (head <= 192 && value <= 128) return visit(HeadShape<T, 192, 128>{});
    if (Max(head, value) <= 192) return visit(HeadShape<T, 192, 192>{});
    return Max(head, value) <= 256 && visit(HeadShape<T, 256, 256>{});
  };
  if (args.dtype == DType::kFloat16) return of_type(Float16{});
  return args.dtype == DType::kBFloat16 && of_type(BFloat16{});
}

}  // namespace jk::gpu::hopper
#endif  // JK_HOPPER_HOST
