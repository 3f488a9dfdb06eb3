// Prefill on Hopper. Each multiprocessor runs one block of three warpgroups. The first claims
// blocks of rows from a counter and copies their pages, running ahead across block boundaries. The
// other two have 64 rows each, and take a tile's softmax while their product with the last tile's
// values is still running.
#include "attention/gpu_pages.h"
#include "attention/gpu_softmax.h"
#include "gpu/mma_hopper.h"

namespace jk::gpu {

#if defined(JK_HOPPER_HOST)
namespace {

using namespace hopper;

constexpr int kRows = 2 * kGroupRows, kThreads = 3 * kGroupThreads, kConsumerWarps = 8;

template <typename F>
struct Shape {
  using T = typename F::Operand;
  static constexpr int kKeys = F::kDim > 128 ? 64 : 128;
  // Values are held for longer than keys, so they get a third buffer where there is room.
  static constexpr int kKeyStages = 2, kValueStages = F::kDim > 128 ? 2 : 3;
  using Queries = SharedMatrix<T, kRows, F::kDim>;
  using Rows = SharedMatrix<T, kKeys, F::kDim>;
  using Columns = SharedMatrix<T, F::kDim, kKeys>;
  static constexpr int kMatrixBytes = Queries::kBytes + (kKeyStages + kValueStages) * Rows::kBytes +
                                      kConsumerWarps * OutputStage::kBytes;
  static constexpr int kBytes = kMatrixBytes + 2048;  // with barriers and alignment
};

#if defined(JK_HOPPER_DEVICE)

// Buffers that the producer fills and the consumers drain. Both count uses from 0.
template <int kSlots>
struct Ring {
  Barrier filled[kSlots], drained[kSlots];

  JK_DEVICE void Init() {
    for (int i = 0; i < kSlots; ++i) filled[i].Init(kGroupThreads), drained[i].Init(kConsumerWarps);
  }
  JK_DEVICE void WaitForRoom(unsigned use) { drained[use % kSlots].Wait(use / kSlots - 1); }
  JK_DEVICE void Publish(unsigned use) { filled[use % kSlots].ArriveWithCopies(); }
  JK_DEVICE void WaitForData(unsigned use) { filled[use % kSlots].Wait(use / kSlots); }
  JK_DEVICE void Release(unsigned use) {
    if (Lane() == 0) drained[use % kSlots].Arrive();
  }
};

template <typename F>
struct Shared {
  using S = Shape<F>;
  char q[S::Queries::kBytes], keys[S::kKeyStages][S::Rows::kBytes];
  char values[S::kValueStages][S::Rows::kBytes];
  char stages[kConsumerWarps][OutputStage::kBytes];
  Ring<1> q_ring;
  Ring<S::kKeyStages> key_ring;
  Ring<S::kValueStages> value_ring;
  QueryBlock blocks[2];  // published with the queries; one without rows ends the work
  unsigned claims[2];
};

JK_DEVICE int FirstTileKey(const QueryBlock& block) { return block.begin / kTile * kTile; }

// A block that sees no keys still gets one tile, of zeros, all masked.
template <typename F>
JK_DEVICE int Tiles(const QueryBlock& block) {
  return Max(CeilDiv(block.end - FirstTileKey(block), Shape<F>::kKeys), 1);
}

template <typename F>
JK_DEVICE void Produce(const TiledArgs& args, unsigned count, Shared<F>& shared) {
  using S = Shape<F>;
  auto* counter = reinterpret_cast<unsigned*>(args.scratch);
  unsigned item = 0, use = 0;
  for (unsigned index = blockIdx.x, turn = 0; index < count; turn ^= 1) {
    const QueryBlock block = args.FindBlock(index, count, kRows);
    if (block.rows > 0) {
      PageReader<typename F::Stored, F::kDim, S::kKeys, kGroupThreads> reader(args, block,
                                                                              threadIdx.x);
      int key = FirstTileKey(block);
      reader.Seek(key);
      shared.q_ring.WaitForRoom(item);
      if (threadIdx.x == 0) shared.blocks[item % 2] = block;
      CopyQueries<kGroupThreads>(args, block, threadIdx.x, typename S::Queries{shared.q});
      shared.q_ring.Publish(item++);
#pragma unroll 1
      for (const unsigned end = use + Tiles<F>(block); use != end; ++use) {
        shared.key_ring.WaitForRoom(use);
        reader.CopyKeys(shared.keys[use % S::kKeyStages]);
        shared.key_ring.Publish(use);
        shared.value_ring.WaitForRoom(use);
        reader.CopyValues(shared.values[use % S::kValueStages]);
        shared.value_ring.Publish(use);
        reader.Seek(key += S::kKeys);
      }
    }
    if (threadIdx.x == 0) shared.claims[turn] = gridDim.x + atomicAdd(counter, 1);
    SyncNamed(1, kGroupThreads);
    index = shared.claims[turn];
  }
  shared.q_ring.WaitForRoom(item);
  if (threadIdx.x == 0) shared.blocks[item % 2].rows = 0;
  shared.q_ring.Publish(item);
  CommitCopies();
  WaitForCopies<0>();
}

template <typename F, bool kTransposedValues>
class Consumer {
 public:
  JK_DEVICE Consumer(const TiledArgs& args, Shared<F>& shared, int warp)
      : args_(args), shared_(shared), warp_(warp) {}

  JK_DEVICE void Run() {
    if (Group() == 1) EndTurn();
    for (unsigned item = 0;; ++item) {
      shared_.q_ring.WaitForData(item);
      const QueryBlock& block = shared_.blocks[item % 2];
      if (block.rows == 0) break;
      Attend(block, item);
    }
    if (Group() == 0) AwaitTurn();
  }

 private:
  using S = Shape<F>;
  using T = typename S::T;
  static constexpr int kKeyTiles = S::kKeys / kTile, kDimTiles = F::kDim / kTile;

  JK_DEVICE int Group() const { return warp_ / 4; }

  // The two groups start their products in turn, so that one's softmax hides behind the other's.
  JK_DEVICE void AwaitTurn() const { SyncNamed(2 + Group(), 2 * kGroupThreads); }
  JK_DEVICE void EndTurn() const { ArriveNamed(3 - Group(), 2 * kGroupThreads); }

  JK_DEVICE void StartScores() {
    const typename S::Queries q{shared_.q + Group() * kGroupRows * S::Queries::kPanelWidth};
    const typename S::Rows keys{shared_.keys[use_ % S::kKeyStages]};
    BeginProducts();
    StartProduct<T, kKeyTiles, false>(scores_, Describe(q, 0, 0), Describe(keys, 0, 0));
#pragma unroll
    for (int d = kTile; d < F::kDim; d += kTile) {
      StartProduct<T, kKeyTiles, true>(scores_, Describe(q, 0, d), Describe(keys, 0, d));
    }
    CommitProducts();
  }

  JK_DEVICE void StartValues(unsigned use) {
    constexpr int kWidth = Min(kDimTiles, 8);
    char* values = shared_.values[use % S::kValueStages];
    Pin(out_);
    BeginProducts();
#pragma unroll
    for (int n = 0; n < kKeyTiles; ++n) {
#pragma unroll
      for (int t = 0; t < kDimTiles; t += kWidth) {
        if constexpr (kTransposedValues) {
          const uint64_t right = Describe(typename S::Columns{values}, t * kTile, n * kTile);
          StartProduct<T, kWidth, Side::kRight>(out_ + t, weights_[n], right);
        } else {
          const uint64_t right = Describe(typename S::Rows{values}, n * kTile, t * kTile);
          StartProduct<T, kWidth, Side::kRightTransposed>(out_ + t, weights_[n], right);
        }
      }
    }
    CommitProducts();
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

  JK_DEVICE void Attend(const QueryBlock& block, unsigned item) {
    int key = FirstTileKey(block), remaining = Tiles<F>(block) - 1;
    softmax_.Reset(block.bad);
    ForElements(out_, [](float& x, int, int) { x = 0; });
    const auto take_scores = [&] {
      Pin(scores_);
      shared_.key_ring.Release(use_);
      if (remaining == 0) shared_.q_ring.Release(item);
      Softmax(block, key);
    };

    shared_.key_ring.WaitForData(use_);
    FenceShared();
    AwaitTurn();
    StartScores();
    EndTurn();
    WaitForProducts<0>();
    take_scores();
    RoundWeights();
    shared_.value_ring.WaitForData(use_);

#pragma unroll 1
    while (remaining > 0) {
      --remaining, ++use_, key += S::kKeys;
      shared_.key_ring.WaitForData(use_);
      FenceShared();
      AwaitTurn();
      StartScores();
      StartValues(use_ - 1);
      EndTurn();
      WaitForProducts<1>();
      take_scores();
      // This wait is a loop, which also stops ptxas from moving the next one above the softmax.
      Pin(scores_);
      shared_.value_ring.WaitForData(use_);
      WaitForProducts<0>();
      Pin(out_);
      shared_.value_ring.Release(use_ - 1);
      softmax_.Rescale(out_);
      RoundWeights();
    }

    FenceShared();
    StartValues(use_);
    WaitForProducts<0>();
    Pin(out_);
    shared_.value_ring.Release(use_++);
    StoreRows<F>(args_, block, warp_ * kTile, softmax_, out_, OutputStage{shared_.stages[warp_]});
  }

  const TiledArgs& args_;
  Shared<F>& shared_;
  const int warp_;
  unsigned use_ = 0;
  Accumulator scores_[kKeyTiles], out_[kDimTiles];
  Tile<T> weights_[kKeyTiles];
  TileSoftmax softmax_;
};

#endif  // JK_HOPPER_DEVICE

template <typename F, bool kTransposedValues>
__global__ void __launch_bounds__(MaxThreads(kThreads), 1)
    HopperPrefillKernel(const JK_GRID_CONSTANT TiledArgs args, unsigned count) {
#if defined(JK_HOPPER_DEVICE)
  static_assert(sizeof(Shared<F>) + 1024 <= Shape<F>::kBytes);
  char* memory = DynamicShared<char>();
  auto& shared = *reinterpret_cast<Shared<F>*>(memory + (-SharedAddress(memory) & 1023));
  if (threadIdx.x == 0) shared.q_ring.Init(), shared.key_ring.Init(), shared.value_ring.Init();
  __syncthreads();
  // The shuffle tells the compiler that all lanes agree, so descriptors stay in uniform registers.
  const int warp = Shuffle(threadIdx.x / kWarpSize, 0);
  if (warp < 4) {
    ShrinkRegisters<72>();
    Produce(args, count, shared);
  } else {
    GrowRegisters<216>();
    Consumer<F, kTransposedValues>(args, shared, warp - 4).Run();
  }
#endif
}

template <typename F>
bool TryLaunch(const Device& device, const TiledArgs& args) {
  const auto kernel =
      args.transposed_values ? HopperPrefillKernel<F, true> : HopperPrefillKernel<F, false>;
  if (!CanRun(kernel)) return false;
  Require(args.scratch_floats > 0, "scratch is empty");
  const unsigned count = args.BlockNumbers(kRows) * args.cache.heads;
  const unsigned blocks = Min<unsigned>(count, Multiprocessors());
  ZeroAsync(device, args.scratch, sizeof(unsigned));
  Launch(kernel, {blocks, kThreads, Shape<F>::kBytes}, device, args, count);
  return true;
}

}  // namespace

bool PrefillOnHopper(const Device& device, const TiledArgs& args) {
  bool launched = false;
  VisitFormat(args, [&](auto format) {
    using F = decltype(format);
    if constexpr (!F::kFloat32 && !F::kFp8) launched = TryLaunch<F>(device, args);
  });
  return launched;
}

#else

bool PrefillOnHopper(const Device&, const TiledArgs&) { return false; }

#endif

}  // namespace jk::gpu
