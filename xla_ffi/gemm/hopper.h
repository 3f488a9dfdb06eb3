// The main loop of gemm/job.h on Hopper. Blocks stay for many tiles. Their first warpgroups
// multiply and finish, while others fetch each factor, for the next tile too.
#pragma once

#include "gemm/hopper_loaders.h"
#include "gemm/output.h"

#if defined(JK_HOPPER_HOST)

namespace jk::gpu::hopper {

// Left has 64 rows for each warpgroup that multiplies. If kSwapped it is the factor `across`, so
// that a few tokens make the instruction's narrow side.
template <typename Left_, typename Right_, bool kSwapped_, int kRegisters_ = 0, int kResident_ = 1>
struct Loop {
  using Left = Left_;
  using Right = Right_;
  static constexpr bool kSwapped = kSwapped_;
  static constexpr int kResident = kResident_;  // blocks on a multiprocessor
  static constexpr int kConsumers = Left::kSize / kGroupRows * kGroupThreads;
  static constexpr int kProducers = Left::kThreads + Right::kThreads,
                       kThreads = kConsumers + kProducers;
  static constexpr int kTiles = Right::kSize / kTile;
  // Every thread starts with kEven registers. Consumers may take more from the producers.
  static constexpr int kEven = 65536 / kResident / kThreads / 8 * 8;
  static constexpr int kRegisters = kRegisters_ ? kRegisters_ : kEven;
  static constexpr int kProducerRegisters =
      (kEven * kThreads - kRegisters * kConsumers) / kProducers / 8 * 8;

  struct Shared {
    char left[Left::kSlots * Left::kSlotBytes], right[Right::kSlots * Right::kSlotBytes];
    Staging staging[kConsumers / kWarpSize];
    Ring<Left::kSlots> left_ring;
    Ring<Right::kSlots> right_ring;
  };
};

struct Sources {
  Source left, right;
};

#if defined(JK_HOPPER_DEVICE)

template <int kCount, int kEven>
JK_DEVICE void SetRegisters() {
  if constexpr (kCount < kEven) ShrinkRegisters<kCount>();
  if constexpr (kCount > kEven) GrowRegisters<kCount>();
}

template <typename L>
class Consumer {
  using Left = typename L::Left;
  using Right = typename L::Right;
  static constexpr int kLeftSteps = Left::kDepth / kStep;

  typename L::Shared& shared_;
  int row_;  // the warpgroup's first
  bool is_gathered_;
  unsigned left_use_ = 0, right_use_ = 0;

  JK_DEVICE void Wait(int step) {
    if (step % kLeftSteps == 0) shared_.left_ring.WaitForData(left_use_ + step / kLeftSteps);
    shared_.right_ring.WaitForData(right_use_ + step);
    if (is_gathered_) FenceShared();
  }

  JK_DEVICE void Release(int step, bool is_last) {
    if (is_last || (step + 1) % kLeftSteps == 0)
      shared_.left_ring.Release(left_use_ + step / kLeftSteps);
    shared_.right_ring.Release(right_use_ + step);
  }

  template <typename T>
  JK_DEVICE void Start(Accumulator (&sums)[L::kTiles], int step) {
    const typename Left::Shared a{shared_.left + (left_use_ + step / kLeftSteps) % Left::kSlots *
                                                     Left::kSlotBytes};
    const typename Right::Shared b{shared_.right +
                                   (right_use_ + step) % Right::kSlots * Right::kSlotBytes};
    const int first = step % kLeftSteps * kStep;
    const uint64_t left = Left::kTransposed ? Describe(a, first, row_) : Describe(a, row_, first);
    const uint64_t right = Describe(b, 0, 0);
    // A descriptor counts 16 bytes, and 16 terms are 16 lines or part of one.
    const auto further = [](bool transposed, int i) { return i * (transposed ? 128 : 2); };
    Pin(sums);
    BeginProducts();
#pragma unroll
    for (int i = 0; i < kStep / kTile; ++i) {
      StartProduct<T, L::kTiles, true, Left::kTransposed, Right::kTransposed>(
          sums, left + further(Left::kTransposed, i), right + further(Right::kTransposed, i));
    }
    CommitProducts();
  }

 public:
  JK_DEVICE Consumer(typename L::Shared& shared, int row, bool is_gathered)
      : shared_(shared), row_(row), is_gathered_(is_gathered) {}

  template <typename T>
  JK_DEVICE void Multiply(Accumulator (&sums)[L::kTiles], int steps) {
    if (steps == 0) return;
    Wait(0);
#pragma unroll 1
    for (int step = 0;; ++step) {
      Start<T>(sums, step);
      WaitForProducts<1>();
      if (step > 0) Release(step - 1, false);
      if (step + 1 == steps) break;
      Wait(step + 1);
    }
    WaitForProducts<0>();
    Pin(sums);
    Release(steps - 1, true);
  }

  // For a warpgroup whose rows all lie outside the tile.
  JK_DEVICE void Skip(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) Wait(step), Release(step, step + 1 == steps);
  }

  JK_DEVICE void Advance(int steps) {
    left_use_ += CeilDiv(steps, kLeftSteps), right_use_ += steps;
  }
};

template <typename L, typename Job>
JK_DEVICE void Consume(const Job& job, const Sources& sources, typename L::Shared& shared,
                       int warp) {
  const bool is_gathered =
      (L::Left::kCopiesAsync && !sources.left.is_mapped) || !sources.right.is_mapped;
  const int first_row = warp / 4 * kGroupRows;
  Consumer<L> consumer(shared, first_row, is_gathered);
  AwaitEarlierKernels();
  Cursor cursor;
  ResultTile tile;
  for (uint32_t index = blockIdx.x; job.Find(index, cursor, tile); index += gridDim.x) {
    const int steps = CeilDiv(tile.terms, kStep);
    if (!L::kSwapped && first_row >= tile.rows) {
      consumer.Skip(steps);
    } else {
      Accumulator sums[1][L::kTiles] = {};
      if (L::Left::kCopiesAsync && job.down.dense.dtype == DType::kFloat16) {
        consumer.template Multiply<Float16>(sums[0], steps);
      } else {
        consumer.template Multiply<BFloat16>(sums[0], steps);
      }
      job.template Finish<L::kSwapped>(tile, sums, warp * kTile, 0, shared.staging[warp]);
    }
    consumer.Advance(steps);
  }
}

template <bool kIsAcross, typename Job>
JK_DEVICE Window WindowOf(const Job& job, const ResultTile& tile) {
  return kIsAcross ? job.Across(tile) : job.Down(tile);
}

template <typename Loader, bool kIsAcross, typename Job>
JK_DEVICE void Produce(const Job& job, const Source& source, int thread, char* slots,
                       Ring<Loader::kSlots>& ring) {
  if (!kIsAcross || !job.ReadsEarly()) AwaitEarlierKernels();
  Loader::Run(kIsAcross ? job.across : job.down, source, thread, slots, ring, [&](auto load) {
    Cursor cursor;
    ResultTile tile;
#pragma unroll 1
    for (uint32_t index = blockIdx.x; job.Find(index, cursor, tile); index += gridDim.x) {
      load(WindowOf<kIsAcross>(job, tile), tile.terms);
    }
  });
}

#endif  // JK_HOPPER_DEVICE

template <typename L, typename Job>
__global__ void __launch_bounds__(MaxThreads(L::kThreads), L::kResident)
    GemmKernel(const JK_GRID_CONSTANT Job job, const JK_GRID_CONSTANT Sources sources) {
#if defined(JK_HOPPER_DEVICE)
  using Left = typename L::Left;
  using Right = typename L::Right;
  AdmitNextKernel();
  auto& shared = AlignedShared<typename L::Shared>();
  if (threadIdx.x == 0) {
    shared.left_ring.Init(sources.left.is_mapped ? 1 : Left::kThreads, L::kConsumers / kWarpSize);
    shared.right_ring.Init(sources.right.is_mapped ? 1 : Right::kThreads,
                           L::kConsumers / kWarpSize);
    FenceShared();
  }
  __syncthreads();
  const int warp = Shuffle<int>(threadIdx.x / kWarpSize, 0);
  if (warp < L::kConsumers / kWarpSize) {
    SetRegisters<L::kRegisters, L::kEven>();
    Consume<L>(job, sources, shared, warp);
  } else {
    SetRegisters<L::kProducerRegisters, L::kEven>();
    const int thread = threadIdx.x - L::kConsumers;
    if (warp < (L::kConsumers + Left::kThreads) / kWarpSize) {
      Produce<Left, L::kSwapped>(job, sources.left, thread, shared.left, shared.left_ring);
    } else {
      Produce<Right, !L::kSwapped>(job, sources.right, thread - Left::kThreads, shared.right,
                                   shared.right_ring);
    }
  }
#endif
}

// `has_whole_steps` says that every sum has a multiple of kStep terms. Returns false on other GPUs.
template <typename L, typename Job>
bool Run(const Device& device, Job job, bool has_whole_steps) {
  using Left = typename L::Left;
  using Right = typename L::Right;
  const auto kernel = GemmKernel<L, Job>;
  if (!CanRun(kernel)) return false;
  const unsigned tiles =
      L::kSwapped ? job.SetTile(Right::kSize, Left::kSize) : job.SetTile(Left::kSize, Right::kSize);
  const Sources sources{Left::Describe(L::kSwapped ? job.across : job.down, has_whole_steps),
                        Right::Describe(L::kSwapped ? job.down : job.across, has_whole_steps)};
  const unsigned blocks = Min<unsigned>(tiles, L::kResident * Multiprocessors());
  LaunchEarly(kernel, {blocks, L::kThreads, sizeof(typename L::Shared)}, device, job, sources);
  return true;
}

// For dense factors and many rows.
template <bool kTransposedDown, bool kTransposedAcross>
using LargeLoop =
    Loop<Dense<128, kTransposedDown, 4, 64>, Dense<256, kTransposedAcross, 4, 64>, false, 208>;

}  // namespace jk::gpu::hopper

#endif  // JK_HOPPER_HOST
