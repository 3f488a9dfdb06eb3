// A block takes some heads of one token. It widens each tile of slots into shared memory once, as
// both keys and values. A row of 512 sums is too much for one warp's registers, so warps take
// slices of it, and add up their partial scores through shared memory.
#include "attention/gpu_pages.h"
#include "attention/gpu_warp.h"
#include "ops/dsv4_sparse_attention/dsv4_sparse_attention.h"

namespace jk {
namespace gpu {
namespace {

using Pages = Dsv4Pages;

// With kRoomy, tiles rotate through enough buffers to need one barrier each, and not three.
template <typename T, int kHeadTiles, int kSliceCount, bool kRoomy>
struct Shape {
  static constexpr bool kFloat32 = std::is_same_v<T, float>;
  static constexpr int kSlices = kSliceCount, kHeads = kHeadTiles * kTile;
  static constexpr int kKeyTiles = kFloat32 ? 1 : 2, kKeys = kKeyTiles * kTile;
  static constexpr int kThreads = kHeadTiles * kSlices * kWarpSize;

  // Every value in the cache is exact in bfloat16.
  using Widened = std::conditional_t<kFloat32, BFloat16, T>;
  using Slice = Format<T, Widened, Pages::kWidth / kSlices>;
  using Queries = SharedMatrix<T, kHeads, Pages::kWidth>;
  using Rows = SharedMatrix<Widened, kKeys, Pages::kWidth>;

  struct Slots {
    char rows[Rows::kBytes];
    float bias[kKeys];  // 0, or -inf for no slot, or NaN for a bad one
  };
  using Exchange = Packed<float, 4>[kKeyTiles * kLaneElements / 4][kThreads];
  static constexpr int kSlotBuffers = kRoomy ? 3 : 1, kExchanges = kRoomy ? 2 : 1;

  struct Shared {
    char q[Queries::kBytes];
    Exchange exchanges[kExchanges];
    Slots slots[kSlotBuffers];
  };
};

// Brings tiles of slots in through registers: the slots two tiles ahead, their bytes one ahead.
// Eight threads share a slot, with eight elements of each group of 64 apiece.
template <typename S>
class SlotReader {
 public:
  JK_DEVICE SlotReader(const SlotLists& lists, int token) : lists_(lists), token_(token) {}

  // Each list has tiles of its own.
  JK_DEVICE int MainTiles() const { return CeilDiv(lists_.main.count, S::kKeys); }
  JK_DEVICE int Tiles() const { return MainTiles() + CeilDiv(lists_.extra.count, S::kKeys); }

  JK_DEVICE void LoadSlots(int tile) {
    const int first = (tile < MainTiles() ? tile : tile - MainTiles()) * S::kKeys;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int i = first + Key(pass);
      slots_[pass] = i < List(tile).count ? List(tile).At(token_, i) : SlotList::kNone;
    }
  }

  JK_DEVICE void LoadBytes(int tile) {
    const Pages& pages = List(tile).pages;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Bytes& bytes = bytes_[pass] = {};
      if (!pages.Holds(slots_[pass])) {
        bytes.bias = slots_[pass] == SlotList::kNone ? -Infinity() : NaN();
        continue;
      }
      const Pages::Token token = pages.At(slots_[pass]);
#pragma unroll
      for (int g = 0; g < Pages::kGroups; ++g) {
        bytes.groups[g] = LoadPacked<8>(token.quantized() + g * Pages::kGroup + Column());
      }
      bytes.rotated = LoadPacked<8>(token.rotated() + Column());
      bytes.scales = LoadPacked<8>(token.scales);
    }
  }

  JK_DEVICE void Widen(typename S::Slots& to) const {
    const typename S::Rows rows{to.rows};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (Key(pass) >= S::kKeys) continue;
      const Bytes& bytes = bytes_[pass];
#pragma unroll
      for (int g = 0; g < Pages::kGroups; ++g) {
        const float scale = Pages::DecodeScale(bytes.scales.words[g / 4] >> g % 4 * 8);
        Floats<8> values;
#pragma unroll
        for (int w = 0; w < 2; ++w) {
          const float2 low = UnpackPair<Float16>(WidenPair<Fp8, 0, 1>(bytes.groups[g].words[w]));
          const float2 high = UnpackPair<Float16>(WidenPair<Fp8, 2, 3>(bytes.groups[g].words[w]));
          values[4 * w] = low.x * scale, values[4 * w + 1] = low.y * scale;
          values[4 * w + 2] = high.x * scale, values[4 * w + 3] = high.y * scale;
        }
        Store<8>(rows.At(Key(pass), Column()) + g * kPanelElements, values);
      }
      Store<8>(rows.At(Key(pass), Column()) + Pages::kGroups * kPanelElements,
               Unpack(bytes.rotated));
      if (Column() == 0) to.bias[Key(pass)] = bytes.bias;
    }
  }

 private:
  static constexpr int kPasses = CeilDiv(S::kKeys * 8, S::kThreads);
  static constexpr int kPanelElements = S::kKeys * Pages::kGroup;  // a group fills a panel

  struct Bytes {
    Packed<BFloat16, 8> rotated;
    Packed<Fp8, 8> groups[Pages::kGroups];
    Packed<uint8_t, 8> scales;
    float bias;
  };

  JK_DEVICE static int Key(int pass) { return (threadIdx.x + pass * S::kThreads) / 8; }
  JK_DEVICE static int Column() { return threadIdx.x % 8 * 8; }
  JK_DEVICE const SlotList& List(int tile) const {
    return tile < MainTiles() ? lists_.main : lists_.extra;
  }

  const SlotLists& lists_;
  const int token_;
  int slots_[kPasses];
  Bytes bytes_[kPasses];
};

template <typename S>
JK_DEVICE void ShareScores(typename S::Exchange& exchange, Accumulator (&scores)[S::kKeyTiles]) {
#pragma unroll
  for (int i = 0; i < S::kKeyTiles * kLaneElements; i += 4) {
    const float* x = scores[i / kLaneElements].x + i % kLaneElements;
    exchange[i / 4][threadIdx.x] = Pack<float>(Floats<4>{{x[0], x[1], x[2], x[3]}});
  }
}

// Adds up a head tile's partial scores. Each of its warps must get the same bits, which a sum of
// two does in either order.
template <typename S>
JK_DEVICE void SumScores(const typename S::Exchange& exchange,
                         Accumulator (&scores)[S::kKeyTiles]) {
  constexpr bool kPair = S::kSlices == 2;
  const int first = threadIdx.x / (S::kSlices * kWarpSize) * (S::kSlices * kWarpSize) + Lane();
#pragma unroll
  for (int i = 0; i < S::kKeyTiles * kLaneElements; i += 4) {
    float* x = scores[i / kLaneElements].x + i % kLaneElements;
#pragma unroll
    for (int slice = kPair; slice < S::kSlices; ++slice) {
      const auto packed =
          exchange[i / 4][kPair ? threadIdx.x ^ kWarpSize : first + slice * kWarpSize];
      const Floats<4> quad = Unpack(packed);
#pragma unroll
      for (int j = 0; j < 4; ++j) x[j] = slice == 0 ? quad[j] : x[j] + quad[j];
    }
  }
}

template <typename S>
__global__ void __launch_bounds__(S::kThreads)
    SparseAttentionKernel(const JK_GRID_CONSTANT TiledArgs args,
                          const JK_GRID_CONSTANT SlotLists lists) {
  using Slice = typename S::Slice;
  auto& shared = *DynamicShared<typename S::Shared>();
  const int blocks_per_token = CeilDiv(args.heads, S::kHeads),
            token = blockIdx.x / blocks_per_token;
  const QueryBlock block =
      HeadBlock(args, token, blockIdx.x % blocks_per_token * S::kHeads, S::kHeads);
  const int warp = threadIdx.x / kWarpSize;
  const int first_row = warp / S::kSlices * kTile, first_d = warp % S::kSlices * Slice::kDim;
  const typename S::Queries q{shared.q};
  const typename S::Queries own_q{reinterpret_cast<char*>(q.At(first_row, first_d))};

  SlotReader<S> reader(lists, token);
  const auto bring = [&](unsigned tile) {
    reader.Widen(shared.slots[tile % S::kSlotBuffers]);
    reader.LoadBytes(tile + 1);
    reader.LoadSlots(tile + 2);
  };
  reader.LoadSlots(0);
  CopyQueries<S::kThreads>(args, block, threadIdx.x, q);
  CommitCopies();
  reader.LoadBytes(0);
  reader.LoadSlots(1);
  bring(0);
  WaitForCopies<0>();
  __syncthreads();

  // Half of the warps widen the next tile while the other half multiply.
  constexpr bool kAhead = S::kSlotBuffers > 1;
  const bool early = warp < 4;
  WarpAttention<Slice, 1, S::kKeyTiles> attention;
  attention.Start(args, block, nullptr);
#pragma unroll 1
  for (unsigned tile = 0, tiles = reader.Tiles(); tile < tiles; ++tile) {
    typename S::Slots& slots = shared.slots[tile % S::kSlotBuffers];
    char* own_rows = reinterpret_cast<char*>(typename S::Rows{slots.rows}.At(0, first_d));
    if (kAhead && early) bring(tile + 1);
    attention.MultiplyKeys(args, own_q, own_rows);
    ShareScores<S>(shared.exchanges[tile % S::kExchanges], attention.scores[0]);
    if (kAhead && !early) bring(tile + 1);
    __syncthreads();
    SumScores<S>(shared.exchanges[tile % S::kExchanges], attention.scores[0]);
    ForElements(attention.scores[0], [&](float& x, int, int c) {
      const float bias = slots.bias[TileColumn(0) + c];
      x = bias == 0 ? x * attention.scale[0].of[0] : bias;
    });
    attention.softmax[0].Absorb(attention.scores[0], RowFactors::All(1));
    attention.softmax[0].Rescale(attention.out[0]);
    attention.MultiplyValueRows(args, own_rows);
    if constexpr (!kAhead) {
      __syncthreads();
      bring(tile + 1);
      __syncthreads();
    }
  }
  StoreRows<Slice>(args, block, first_row, attention.softmax[0], attention.out[0],
                   OutputStage{own_q.data}, first_d);
}

template <typename S>
void LaunchShaped(const Device& device, const TiledArgs& args, const SlotLists& lists) {
  const unsigned blocks = args.tokens * CeilDiv(args.heads, S::kHeads);
  Launch(SparseAttentionKernel<S>, {blocks, S::kThreads, sizeof(typename S::Shared)}, device, args,
         lists);
}

}  // namespace
}  // namespace gpu

void Dsv4SparseAttention(const Device& device, const AttentionArgs& args, const SlotLists& lists) {
  using namespace gpu;
  Require(Aligned(lists.main.pages.data, lists.extra.pages.data), "a cache is not aligned");
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    // 64 heads share each read where memory allows, unless that leaves most of the GPU idle.
    if constexpr (sizeof(T) == 2 && kWarpSize == 32) {
      using Wide = Shape<T, 4, 2, true>;
      const bool busy = int64_t{args.tokens} * CeilDiv(args.heads, kTile) > 2 * Multiprocessors();
      if (busy && args.heads > 32 && MaxSharedBytes() >= int{sizeof(typename Wide::Shared)}) {
        return LaunchShaped<Wide>(device, ForTiles(args), lists);
      }
    }
    LaunchShaped<Shape<T, 1, 4, false>>(device, ForTiles(args), lists);
  });
}

}  // namespace jk
