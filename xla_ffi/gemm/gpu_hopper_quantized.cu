// Quantised weights on Hopper. Their bytes are copied to shared memory as they are stored. The
// warpgroups that multiply decode them into registers, as the instruction's left operand, so the
// tokens make its narrow side. Where tiles are too few to fill the GPU, the blocks of a cluster
// share out the terms of one.
#include <algorithm>
#include <cmath>

#include "gemm/hopper_codes.h"
#include "gemm/product.h"

namespace jk::gpu {

#if defined(JK_HOPPER_HOST)

using namespace hopper;

namespace {

constexpr int kConsumers = 2 * kGroupThreads, kThreads = kConsumers + kGroupThreads;
constexpr int kMaxSplits = 8, kMinSplitTerms = 512;

template <int kTokens_>
struct Shape {
  static constexpr int kTokens = kTokens_, kTiles = kTokens / kTile;
  // With few tokens decoding is the bound, and a second block hides its latency.
  static constexpr int kResident = kTokens <= 64 ? 2 : 1;
  static constexpr int kRegisters = kResident == 2 ? 96 : 208,
                       kProducerRegisters = kResident == 2 ? 48 : 88;
  static constexpr int kCodeRoom = (kResident == 2 ? 80 : 96) << 10;
  static constexpr int kJoined = kTokens <= 32 ? 2 : 1;  // steps that wait for their tokens as one
  using Tokens = Dense<kTokens, false, kTokens == 64 || kTokens == 256 ? 4 : 8,
                       kGroupThreads - Codes::kThreads, kJoined>;

  struct Shared {
    char codes[kCodeRoom], tokens[Tokens::kSlots * Tokens::kSlotBytes];
    Ring<Codes::kMaxSlots> code_ring;
    Ring<Tokens::kSlots / kJoined> token_ring;
  };
};

struct Plan {
  Source tokens;
  Codes codes;
  Divisor splits;  // the blocks of a cluster
  int split_terms;

  JK_DEVICE int OwnSplit() const { return blockIdx.x - splits.Quotient(blockIdx.x) * splits.value; }
};

#if defined(JK_HOPPER_DEVICE)

// visit(tile) for the block's tiles, each with the block's own terms, in whole groups of runs.
template <typename Visitor>
JK_DEVICE void ForTiles(const ProductJob& job, const Plan& plan, Visitor visit) {
  Cursor cursor;
  ResultTile tile;
#pragma unroll 1
  for (uint32_t index = blockIdx.x; job.Find(plan.splits.Quotient(index), cursor, tile);
       index += gridDim.x) {
    tile.first_term = plan.OwnSplit() * plan.split_terms;
    const int terms = Min(Max(tile.terms - tile.first_term, 0), plan.split_terms);
    tile.terms = CeilDiv(terms, kQuadTerms) * kQuadTerms;
    visit(tile);
  }
}

template <typename S>
class Consumer {
  using Tokens = typename S::Tokens;
  using Sums = Accumulator[S::kTiles];

  const ProductJob& job_;
  const Plan& plan_;
  typename S::Shared& shared_;
  int warp_;
  SlotCursor slot_;
  unsigned token_pairs_ = 0;  // of slots, so far

  JK_DEVICE char* Slot() const { return shared_.codes + slot_.index * plan_.codes.slot_bytes; }

  JK_DEVICE void NextSlot() {
    shared_.code_ring.ReleaseByLane(slot_.index);
    slot_.Advance(plan_.codes.slots);
  }

  JK_DEVICE static unsigned RingUse(unsigned pair, int step) {
    return S::kJoined == 2 ? pair : 2 * pair + step;
  }

  JK_DEVICE void Start(Sums& sums, const Tile<BFloat16> (&weights)[kStep / kTile], unsigned pair,
                       int step) {
    if (step % S::kJoined == 0) {
      shared_.token_ring.WaitForData(RingUse(pair, step));
      if (!plan_.tokens.is_mapped) FenceShared();
    }
    const uint64_t tokens =
        Describe(Tokens::Slot(shared_.tokens, 2 * pair), 0, 0) + step * Tokens::kSlotBytes / 16;
    Pin(sums);
    BeginProducts();
#pragma unroll
    for (int i = 0; i < kStep / kTile; ++i) {
      StartProduct<BFloat16, S::kTiles, true>(sums, weights[i], tokens + 2 * i);
    }
    CommitProducts();
  }

  // Each step is decoded while the one before it is multiplied. No product is in flight between
  // trips, or ptxas would keep registers for those of every format at once.
  // It ends while it still holds the tile's last slot.
  template <typename F>
  JK_DEVICE void Multiply(Sums& sums, const ResultTile& tile) {
    uint32_t run = tile.first_term / kRun;
    const uint32_t end = run + tile.terms / kRun;
    CodeReader<F> reader(plan_.codes, job_.across, job_.Across(tile), warp_ * kTile);
    Tile<BFloat16> even[kStep / kTile], odd[kStep / kTile];
    reader.Open(Slot(), run), reader.ReadScales(run), reader.Decode(even, run, 0);
#pragma unroll 1
    do {
      const unsigned pair = token_pairs_++;
      Start(sums, even, pair, 0);
      reader.Decode(odd, run, 1);
      Start(sums, odd, pair, 1);
      WaitForProducts<1>();
      if (S::kJoined == 1) shared_.token_ring.Release(RingUse(pair, 0));
      if ((run += kQuadRuns) < end) {
        if (run % kSlotRuns<F> == 0) {
          NextSlot();
          shared_.code_ring.filled[slot_.index].Wait(slot_.phase);
          reader.Open(Slot(), run);
        }
        reader.ReadScales(run), reader.Decode(even, run, 0);
      }
      WaitForProducts<0>();
      shared_.token_ring.Release(RingUse(pair, 1));
    } while (run < end);
    Pin(sums);
  }

  // Each warp's sums go to one block of the cluster, which adds them in order. Returns whether that
  // is this one. They pass through the tokens' ring, as a block with a cluster has no other tile.
  JK_DEVICE bool Join(Sums& sums) {
    constexpr int kFours = S::kTiles * kLaneElements / 4;
    static_assert(kFours * kConsumers * sizeof(Floats<4>) <= sizeof(shared_.tokens));
    const int splits = plan_.splits.value;
    const bool is_owner = warp_ - plan_.splits.Quotient(warp_) * splits == plan_.OwnSplit();
    float* own = reinterpret_cast<float*>(shared_.tokens) + 4 * threadIdx.x;
    SyncNamed(1, kConsumers);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      float* four = sums[i / 2].x + i % 2 * 4;
      Store(own + i * 4 * kConsumers, Floats<4>{{four[0], four[1], four[2], four[3]}});
      four[0] = four[1] = four[2] = four[3] = 0;
    }
    ArriveInCluster(), WaitForCluster();
#pragma unroll 1
    for (int block = 0; block < (is_owner ? splits : 0); ++block) {
      const float* theirs = InBlockOfCluster(own, block);
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const Floats<4> four = Load<4>(theirs + i * 4 * kConsumers);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i / 2].x[i % 2 * 4 + j] += four[j];
      }
    }
    ArriveInCluster();
    return is_owner;
  }

 public:
  JK_DEVICE Consumer(const ProductJob& job, const Plan& plan, typename S::Shared& shared, int warp)
      : job_(job), plan_(plan), shared_(shared), warp_(warp) {}

  JK_DEVICE void Run(const ResultTile& tile) {
    Accumulator sums[1][S::kTiles] = {};
    shared_.code_ring.filled[slot_.index].Wait(slot_.phase);
    if (tile.terms > 0) {
      VisitFormatOnDevice(job_.across.quantized.qtype,
                          [&](auto format) __attribute__((always_inline)) {
                            Multiply<decltype(format)>(sums[0], tile);
                          });
    }
    // The warp's own lines of the last slot are its staging.
    static_assert(sizeof(Staging) == kTile * Codes::kLineBytes);
    if (plan_.splits.value == 1 || Join(sums[0])) {
      job_.Finish<true>(tile, sums, warp_ * kTile, 0, reinterpret_cast<Staging*>(Slot())[warp_]);
    }
    if (plan_.splits.value > 1) WaitForCluster();
    FenceShared();
    NextSlot();
  }
};

#endif  // JK_HOPPER_DEVICE

template <typename S>
__global__ void __launch_bounds__(MaxThreads(kThreads), S::kResident)
    QuantizedKernel(const JK_GRID_CONSTANT ProductJob job, const JK_GRID_CONSTANT Plan plan) {
#if defined(JK_HOPPER_DEVICE)
  using Tokens = typename S::Tokens;
  AdmitNextKernel();
  auto& shared = AlignedShared<typename S::Shared>();
  if (threadIdx.x == 0) {
    shared.code_ring.Init(Codes::kThreads, kConsumers / kWarpSize);
    shared.token_ring.Init(S::kJoined * (plan.tokens.is_mapped ? 1 : Tokens::kThreads),
                           kConsumers / kWarpSize);
    FenceShared();
  }
  __syncthreads();
  const int warp = Shuffle<int>(threadIdx.x / kWarpSize, 0);
  if (warp < kConsumers / kWarpSize) {
    GrowRegisters<S::kRegisters>();
    AwaitEarlierKernels();
    Consumer<S> consumer(job, plan, shared, warp);
    ForTiles(job, plan,
             [&](const ResultTile& tile) __attribute__((always_inline)) { consumer.Run(tile); });
  } else {
    ShrinkRegisters<S::kProducerRegisters>();
    const int thread = threadIdx.x - kConsumers;
    if (warp < (kConsumers + Codes::kThreads) / kWarpSize) {
      if (!job.ReadsEarly()) AwaitEarlierKernels();
      SlotCursor slot;
      ForTiles(job, plan, [&](const ResultTile& tile) {
        plan.codes.Fetch(job.across, job.Across(tile), tile.first_term, tile.terms, thread,
                         shared.codes, shared.code_ring, slot);
      });
      CommitCopies(), WaitForCopies<0>();
    } else {
      AwaitEarlierKernels();
      Tokens::Run(job.down, plan.tokens, thread - Codes::kThreads, shared.tokens, shared.token_ring,
                  [&](auto load) {
                    ForTiles(job, plan, [&](const ResultTile& tile) {
                      load({tile.first_row, tile.rows, tile.first_term}, tile.terms);
                    });
                  });
    }
  }
#endif
}

// kTokens to a tile, which takes kQuadTime for four runs.
template <int kTokens, int kQuadTime>
struct Choice {
  int splits = 1;
  int64_t time;  // an estimate, in nanoseconds

  explicit Choice(const ProductJob& job) {
    const int units = Multiprocessors(), rows = job.UsualRows();
    int64_t tiles = job.UsualRowTiles(kTokens) * CeilDiv(job.outputs, Codes::kLines);
    if (job.groups.starts) {  // Half of the groups have more rows than usual.
      const int more = rows + std::sqrt(rows);
      tiles = (tiles + tiles * CeilDiv(more, kTokens) / CeilDiv(rows, kTokens)) / 2;
    }
    // A cluster lies within one of the GPU's eight parts, so large ones leave some of each idle.
    const auto fits = [&](int blocks) { return tiles * blocks <= units - 8 * (blocks - 2); };
    while (!job.groups.starts && !job.exact && splits < kMaxSplits && fits(splits + 1) &&
           job.inputs >= (splits + 1) * kMinSplitTerms)
      ++splits;
    const int64_t quads = CeilDiv(job.inputs, kQuadTerms * splits);
    time = CeilDiv(tiles * splits, units) * (quads * kQuadTime + 8 * kTokens * splits);
  }

  bool Run(const Device& device, ProductJob job) const {
    using S = Shape<kTokens>;
    const auto kernel = QuantizedKernel<S>;
    if (!CanRun(kernel)) return false;
    const unsigned tiles = job.SetTile(kTokens, Codes::kLines);
    const Codes codes(job.across, S::kCodeRoom);
    const int slot_terms = codes.slot_runs * kRun;
    const Plan plan{S::Tokens::Describe(job.down, false), codes, Divisor(splits),
                    CeilDiv(job.inputs, slot_terms * splits) * slot_terms};
    const unsigned blocks =
        splits > 1 ? tiles * splits : Min<unsigned>(tiles, S::kResident * Multiprocessors());
    LaunchEarly(kernel, {blocks, kThreads, sizeof(typename S::Shared), 0, unsigned(splits)}, device,
                job, plan);
    return true;
  }
};

template <typename... Choices>
bool RunQuickest(const Device& device, const ProductJob& job, const Choices&... choices) {
  const int64_t least = std::min({choices.time...});
  return ((choices.time == least && choices.Run(device, job)) || ...);
}

}  // namespace

bool QuantizedOnHopper(const Device& device, const ProductJob& job) {
  if (!Suits(job.down, DType::kBFloat16)) return false;
  if (job.transposed) return TransposedQuantizedOnHopper(device, job);
  return job.across.half % 8 == 0 &&
         RunQuickest(device, job, Choice<32, 560>(job), Choice<64, 660>(job), Choice<128, 900>(job),
                     Choice<256, 1330>(job));
}

#else

bool QuantizedOnHopper(const Device&, const ProductJob&) { return false; }

#endif

}  // namespace jk::gpu
