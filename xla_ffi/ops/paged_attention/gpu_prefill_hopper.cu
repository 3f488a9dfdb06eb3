// Prefill on Hopper. Each multiprocessor runs one block of three warpgroups. The first claims
// blocks of rows from a counter and copies their pages, running ahead across block boundaries. The
// other two have 64 rows each, and take a tile's softmax while their product with the last tile's
// values is still running.
#include "attention/gpu_pages.h"
#include "gpu/pipeline_hopper.h"
#include "ops/paged_attention/gpu.h"
#include "ops/paged_attention/gpu_split.h"

namespace jk::gpu {

#if defined(JK_HOPPER_HOST)
namespace {

using namespace hopper;

constexpr int kRows = 2 * kGroupRows, kThreads = 3 * kGroupThreads, kConsumerWarps = 8;

template <typename Format, bool kIsExact>
struct Shape {
  using F = Format;
  using T = typename F::Operand;
  static constexpr bool kExact = kIsExact;
  static constexpr int kKeys = kExact ? kExactKeyTiles<F> * kTile : F::kDim > 128 ? 64 : 128;
  static constexpr int kGrain = kExact ? kKeys : kTile;  // of the first step's start
  // Values are held for longer than keys, so they get a third buffer where there is room.
  static constexpr int kKeyStages = kExact ? 4 : 2, kValueStages = kExact          ? 4
                                                                   : F::kDim > 128 ? 2
                                                                                   : 3;
  using Queries = SharedMatrix<T, kRows, F::kDim>;
  using Rows = SharedMatrix<T, kKeys, F::kDim>;
  using Columns = SharedMatrix<T, F::kDim, kKeys>;
  static constexpr int kMatrixBytes = Queries::kBytes + (kKeyStages + kValueStages) * Rows::kBytes +
                                      kConsumerWarps * OutputStage::kBytes;
  static constexpr int kBytes = kMatrixBytes + 1024;  // with barriers
};

#if defined(JK_HOPPER_DEVICE)

template <typename S>
struct Shared {
  char q[S::Queries::kBytes], keys[S::kKeyStages][S::Rows::kBytes];
  char values[S::kValueStages][S::Rows::kBytes];
  char stages[kConsumerWarps][OutputStage::kBytes];
  Ring<1> q_ring;
  Ring<S::kKeyStages> key_ring;
  Ring<S::kValueStages> value_ring;
  PrefillBlock blocks[2];  // published with the queries; one without rows ends the work
  unsigned claims[2];
};

// A block that sees no keys still gets one tile, of zeros, all masked.
template <typename S>
JK_DEVICE int Tiles(const QueryBlock& block) {
  return Max(CeilDiv(Splits::Keys(block, S::kGrain), S::kKeys), 1);
}

template <typename S>
JK_DEVICE void Produce(const TiledArgs& args, const Splits& splits, Shared<S>& shared) {
  using F = typename S::F;
  auto* counter = reinterpret_cast<unsigned*>(args.scratch);
  const unsigned count = splits.Blocks(args);
  unsigned item = 0, use = 0;
  for (unsigned index = blockIdx.x, turn = 0; index < count; turn ^= 1) {
    const PrefillBlock block = splits.Find(args, index, count);
    if (block.rows > 0) {
      PageReader<typename F::Stored, F::kDim, S::kKeys, kGroupThreads> reader(args, block,
                                                                              threadIdx.x);
      int key = Splits::FirstKey(block, S::kGrain);
      reader.Seek(key);
      Barrier& queries = shared.q_ring.WaitForRoom(item);
      if (threadIdx.x == 0) shared.blocks[item % 2] = block;
      CopyQueries<kGroupThreads>(args, block, threadIdx.x, typename S::Queries{shared.q});
      queries.ArriveWithCopies();
      ++item;
#pragma unroll 1
      for (const unsigned end = use + Tiles<S>(block); use != end; ++use) {
        Barrier& keys = shared.key_ring.WaitForRoom(use);
        reader.CopyKeys(shared.keys[use % S::kKeyStages]);
        keys.ArriveWithCopies();
        Barrier& values = shared.value_ring.WaitForRoom(use);
        reader.CopyValues(shared.values[use % S::kValueStages]);
        values.ArriveWithCopies();
        reader.Seek(key += S::kKeys);
      }
    }
    if (threadIdx.x == 0) shared.claims[turn] = gridDim.x + atomicAdd(counter, 1);
    SyncNamed(1, kGroupThreads);
    index = shared.claims[turn];
  }
  Barrier& queries = shared.q_ring.WaitForRoom(item);
  if (threadIdx.x == 0) shared.blocks[item % 2].rows = 0;
  queries.ArriveWithCopies();
  CommitCopies();
  WaitForCopies<0>();
}

template <typename S, bool kTransposedValues>
class Consumer {
 public:
  JK_DEVICE Consumer(const TiledArgs& args, const Splits& splits, Shared<S>& shared, int warp)
      : args_(args), splits_(splits), shared_(shared), warp_(warp) {}

  JK_DEVICE void Run() {
    Turns{Group()}.Open();
    for (unsigned item = 0;; ++item) {
      shared_.q_ring.WaitForData(item);
      const PrefillBlock& block = shared_.blocks[item % 2];
      if (block.rows == 0) break;
      Attend(block, item);
    }
    Turns{Group()}.Close();
  }

 private:
  using F = typename S::F;
  using T = typename S::T;
  static constexpr int kKeyTiles = S::kKeys / kTile, kDimTiles = F::kDim / kTile;

  JK_DEVICE int Group() const { return warp_ / 4; }

  JK_DEVICE void StartScores() {
    const typename S::Queries q{shared_.q + Group() * kGroupRows * S::Queries::kPanelWidth};
    const typename S::Rows keys{shared_.keys[use_ % S::kKeyStages]};
    hopper::StartScores(scores_, q, keys);
  }

  JK_DEVICE void StartValues(unsigned use) {
    char* values = shared_.values[use % S::kValueStages];
    if constexpr (kTransposedValues) {
      StartSums<Side::kRight>(out_, weights_, typename S::Columns{values});
    } else {
      StartSums(out_, weights_, typename S::Rows{values});
    }
  }

  JK_DEVICE void Softmax(const QueryBlock& block, int first_key) {
    RowFactors scale = RowFactors::All(args_.scale * kLog2E);
    AdjustScores<false>(args_, block, warp_ * kTile, first_key, scores_, scale);
    softmax_.Absorb(scores_, scale);
  }

  JK_DEVICE void RoundWeights() {
#pragma unroll
    for (int n = 0; n < kKeyTiles; ++n) weights_[n] = ToTile<T>(scores_[n]);
  }

  JK_DEVICE void Attend(const PrefillBlock& block, unsigned item) {
    int key = Splits::FirstKey(block, S::kGrain), remaining = Tiles<S>(block) - 1;
    softmax_.Reset(block.bad);
    ForElements(out_, [](float& x, int, int) { x = 0; });
    PieceSums<kDimTiles> pieces;
    const auto take_scores = [&] {
      Pin(scores_);
      shared_.key_ring.Release(use_);
      if (remaining == 0) shared_.q_ring.Release(item);
      Softmax(block, key);
    };

    shared_.key_ring.WaitForData(use_);
    FenceShared();
    Turns{Group()}.Await();
    StartScores();
    Turns{Group()}.End();
    WaitForProducts<0>();
    take_scores();
    RoundWeights();
    shared_.value_ring.WaitForData(use_);

#pragma unroll 1
    while (remaining > 0) {
      --remaining, ++use_, key += S::kKeys;
      shared_.key_ring.WaitForData(use_);
      FenceShared();
      Turns{Group()}.Await();
      StartScores();
      StartValues(use_ - 1);
      Turns{Group()}.End();
      const bool starts_piece = S::kExact && KeyPiece::StartsAt(key);
      const TileSoftmax ended = softmax_;
      if (starts_piece) softmax_.Reset(false);
      WaitForProducts<1>();
      take_scores();
      // This wait is a loop, which also stops ptxas from moving the next one above the softmax.
      Pin(scores_);
      shared_.value_ring.WaitForData(use_);
      WaitForProducts<0>();
      Pin(out_);
      shared_.value_ring.Release(use_ - 1);
      starts_piece ? pieces.Add(ended, out_) : softmax_.Rescale(out_);
      RoundWeights();
    }

    FenceShared();
    StartValues(use_);
    WaitForProducts<0>();
    Pin(out_);
    shared_.value_ring.Release(use_++);
    const OutputStage stage{shared_.stages[warp_]};
    if constexpr (S::kExact) {
      pieces.Add(softmax_, out_);
      StoreRows<F>(args_, block, warp_ * kTile, pieces.Softmax(), pieces.out, stage);
    } else {
      splits_.Store<F>(args_, block, warp_ * kTile, softmax_, out_, stage);
    }
  }

  const TiledArgs& args_;
  const Splits& splits_;
  Shared<S>& shared_;
  const int warp_;
  unsigned use_ = 0;
  Accumulator scores_[kKeyTiles], out_[kDimTiles];
  Tile<T> weights_[kKeyTiles];
  TileSoftmax softmax_;
};

#endif  // JK_HOPPER_DEVICE

template <typename S, bool kTransposedValues>
__global__ void __launch_bounds__(MaxThreads(kThreads), 1)
    HopperPrefillKernel(const JK_GRID_CONSTANT TiledArgs args,
                        const JK_GRID_CONSTANT Splits splits) {
#if defined(JK_HOPPER_DEVICE)
  static_assert(sizeof(Shared<S>) <= S::kBytes);
  auto& shared = AlignedShared<Shared<S>>();
  if (threadIdx.x == 0) {
    shared.q_ring.Init(kGroupThreads, kConsumerWarps);
    shared.key_ring.Init(kGroupThreads, kConsumerWarps);
    shared.value_ring.Init(kGroupThreads, kConsumerWarps);
  }
  __syncthreads();
  // The shuffle tells the compiler that all lanes agree, so descriptors stay in uniform registers.
  const int warp = Shuffle(threadIdx.x / kWarpSize, 0);
  if (warp < 4) {
    ShrinkRegisters<S::kExact ? 56 : 72>();
    Produce(args, splits, shared);
  } else {
    GrowRegisters<S::kExact ? 224 : 216>();
    Consumer<S, kTransposedValues>(args, splits, shared, warp - 4).Run();
  }
#endif
}

template <typename S, bool kTransposedValues>
bool TryLaunch(const Device& device, const TiledArgs& args) {
  const auto kernel = HopperPrefillKernel<S, kTransposedValues>;
  if (!CanRun(kernel)) return false;
  Require(args.scratch_floats > 0, "scratch is empty");
  const Splits splits = PlanSplits(device, args, kRows);
  const unsigned blocks = Min<unsigned>(splits.MostBlocks(args), Multiprocessors());
  ZeroAsync(device, args.scratch, sizeof(unsigned));
  Launch(kernel, {blocks, kThreads, S::kBytes}, device, args, splits);
  MergeSplits(device, args, splits);
  return true;
}

}  // namespace

bool PrefillOnHopper(const Device& device, const TiledArgs& args) {
  bool launched = false;
  VisitFormat(args, [&](auto format) {
    using F = decltype(format);
    if constexpr (!F::kFloat32 && !F::kFp8) {
      if (!args.exact) {
        launched = args.transposed_values ? TryLaunch<Shape<F, false>, true>(device, args)
                                          : TryLaunch<Shape<F, false>, false>(device, args);
      } else if constexpr (F::kDim <= 128) {  // Registers hold no second sums of a wider head.
        launched = !args.transposed_values && TryLaunch<Shape<F, true>, false>(device, args);
      }
    }
  });
  return launched;
}

#else

bool PrefillOnHopper(const Device&, const TiledArgs&) { return false; }

#endif

}  // namespace jk::gpu
