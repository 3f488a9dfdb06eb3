// Latent heads, and others too large for one warp. Four warps share 16 rows: each takes every
// fourth tile of the head, for the queries and for the sums, and they add up their partial scores
// through shared memory. A latent tile is copied once, as both keys and values.
#include "gpu/async_copy.h"
#include "gpu/vector.h"
#include "ops/paged_attention/gpu.h"
#include "ops/paged_attention/gpu_decode.h"
#include "ops/paged_attention/gpu_wide.h"

namespace jk::gpu {
namespace {

constexpr int kSlices = 4, kSliceStep = kSlices * kTile;
constexpr int kKeyTiles = kWideKeyDim / kSliceStep, kValueTiles = kWideValueDim / kSliceStep;

template <typename T>
using WideTile = SharedMatrix<T, kTile, kWideKeyDim>;

// Copies tiles of 16 keys or values. Outside the block's keys they are zeros, and on a bad page
// NaN.
template <typename T, int kThreads>
class TileReader {
  static constexpr int kRun = kChunkBytes / sizeof(T), kLanesPerKey = kThreads / kTile;

  const TiledArgs& args_;
  const QueryBlock& block_;
  int key_, page_;

  JK_DEVICE bool IsLive() const { return key_ >= block_.begin && key_ < block_.end; }

 public:
  JK_DEVICE TileReader(const TiledArgs& args, const QueryBlock& block)
      : args_(args), block_(block) {}

  // Call it well before the copy.
  JK_DEVICE void Seek(int first_key) {
    key_ = first_key + threadIdx.x / kLanesPerKey;
    page_ = IsLive() ? args_.PageOf(block_.sequence, args_.by_page_size.Quotient(key_)) : 0;
  }

  JK_DEVICE void Copy(const PagedArray& array, WideTile<T> to) const {
    const PagedCache& cache = args_.cache;
    const int row = threadIdx.x / kLanesPerKey, first = threadIdx.x % kLanesPerKey * kRun;
    const int width = CeilDiv(cache.head_dim, kTile) * kTile;
    const bool is_live = IsLive(), exists = is_live && InRange(page_, cache.pages);
    const int64_t start =
        exists ? array.Row(block_.kv_head, page_,
                           key_ - args_.by_page_size.Quotient(key_) * cache.page_size)
               : 0;
    if (args_.whole_key_chunks && array.contiguous() && !IsFp8(cache.dtype) && exists == is_live) {
      const T* from = static_cast<const T*>(array.data) + start + first;
#pragma unroll
      for (int d = 0; d < kWideKeyDim; d += kLanesPerKey * kRun) {
        if (d + first >= width) break;
        CopyChunkAsync(to.Within(0, d * sizeof(T), row, first * sizeof(T)), from + d,
                       exists && d + first < cache.head_dim ? kChunkBytes : 0);
      }
      return;
    }
#pragma unroll 2
    for (int d = first; d < width; d += kLanesPerKey * kRun) {
      Floats<kRun> values = Splat<kRun>(is_live && !exists ? NaN() : 0);
      if (exists && d < cache.head_dim) values = ReadRun(array, start, d);
      Store(to.At(row, d), values);
    }
  }

 private:
  JK_DEVICE Floats<kRun> ReadRun(const PagedArray& array, int64_t start, int d) const {
    const DType dtype = args_.cache.dtype;
    if (args_.whole_key_chunks && array.run_shift >= 2 + (kRun > 4)) {
      const int64_t at = start + array.Element(d);
      if (dtype == DType::kFp8) return Load<kRun>(static_cast<const Fp8*>(array.data) + at);
      if (dtype == DType::kFp8Fnuz) return Load<kRun>(static_cast<const Fp8Fnuz*>(array.data) + at);
      return Load<kRun>(static_cast<const T*>(array.data) + at);
    }
    Floats<kRun> values = {};
#pragma unroll 1
    for (int i = kRun - 1; i >= 0; --i) {
#pragma unroll
      for (int j = kRun - 1; j > 0; --j) values[j] = values[j - 1];
      values[0] = ReadElement(array, dtype, start + array.Element(d + i));
    }
    return values;
  }
};

template <typename T, int kRowTiles>
struct Wide {
  using Sums = WideSums<T>;
  static constexpr int kRows = kRowTiles * kTile, kThreads = kRowTiles * kSlices * kWarpSize;
  static constexpr int kResident = sizeof(T) == 2 && kRowTiles == 1 ? 2 : 1;
  using Exchange = Packed<float, 4>[kLaneElements / 4][kThreads];
  static constexpr int kTileBytes = WideTile<T>::kBytes;
  static constexpr int kSlots = Min<int>((kPortableSharedBytes - sizeof(Exchange)) / kTileBytes, 4);
  static constexpr int kBytes = kSlots * kTileBytes + sizeof(Exchange);
  static constexpr int kRowFloats = kPartialFloats<kWideValueDim>;
  static_assert(kRows * kRowFloats * sizeof(float) <= kSlots * kTileBytes);

  // Leaves the partial rows where the tiles were.
  JK_DEVICE static void Attend(const TiledArgs& args, const QueryBlock& block, char* shared) {
    const PagedCache& cache = args.cache;
    const int warp = threadIdx.x / kWarpSize;
    const int first_row = warp / kSlices * kTile, first_d = warp % kSlices * kTile;
    // Unless they are the same, a tile of values follows each one of keys.
    const int apart = !cache.is_latent, first_key = block.begin / kTile * kTile;
    const int tiles = CeilDiv(Max(block.end - first_key, 0), kTile) << apart;
    const auto slot = [&](unsigned tile) {
      return WideTile<T>{shared + tile % kSlots * kTileBytes};
    };
    TileReader<T, kThreads> reader(args, block);
    const auto fetch = [&](int tile) {
      if (tile < tiles) reader.Copy(tile & apart ? cache.v : cache.k, slot(tile));
      CommitCopies();
      reader.Seek(first_key + ((tile + 1) >> apart) * kTile);
    };
    reader.Seek(first_key);
    AwaitEarlierKernels();
#pragma unroll 1
    for (int tile = 0; tile < kSlots - 1; ++tile) fetch(tile);

    Tile<T> q[kKeyTiles];
    ReadQueries(args, block, first_row, first_d, q);
    Accumulator out[kValueTiles] = {}, scores[1] = {};
    TileSoftmax softmax;
    softmax.Reset(block.bad);
    const float scale = args.scale * kLog2E * cache.k.Scale(block.kv_head);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      if constexpr (kSlots > 1) WaitForCopies<Max(kSlots - 2, 0)>();
      __syncthreads();
      fetch(tile + kSlots - 1);
      if constexpr (kSlots == 1) WaitForCopies<0>(), __syncthreads();
      const WideTile<T> rows = slot(tile);
      if (!(tile & apart)) {
        Accumulator halves[2] = {};  // One chain of products would wait for each of its own.
#pragma unroll
        for (int i = 0; i < kKeyTiles; ++i) {
          const int d = i * kSliceStep + first_d;
          if (d < cache.head_dim) Mma(halves[i % 2], q[i], Load<Side::kRight>(rows, i, first_d));
        }
        scores[0] = SumScores(*reinterpret_cast<Exchange*>(shared + kSlots * kTileBytes), halves);
        RowFactors pending = RowFactors::All(scale);
        AdjustScores<Sums::kFloat32>(args, block, first_row, first_key + (tile >> apart) * kTile,
                                     scores, pending);
        softmax.Absorb(scores, pending), softmax.Rescale(out);
        if (apart) continue;
      }
      const Tile<T> weights = ToTile<T>(scores[0]);
#pragma unroll
      for (int i = 0; i < kValueTiles; ++i) {
        if (i * kSliceStep + first_d < cache.value_dim)
          Mma(out[i], weights, Load<Side::kRightTransposed>(rows, i, first_d));
      }
    }
    WaitForCopies<0>();
    __syncthreads();
    Publish(args, block, reinterpret_cast<float*>(shared) + first_row * kRowFloats, first_d,
            softmax, out);
  }

  JK_DEVICE static Partial<Sums> Read(char* shared, int row, int d) {
    return Partial<Sums>::Read(reinterpret_cast<float*>(shared) + row * kRowFloats, d);
  }

 private:
  // A slice's tiles lie whole panels apart.
  template <Side kSide>
  JK_DEVICE static Tile<T> Load(WideTile<T> rows, int i, int first_d) {
    return WideTile<T>{rows.data + i * kSliceStep * kTile * sizeof(T)}.template Load<kSide>(
        0, first_d);
  }

  JK_DEVICE static void ReadQueries(const TiledArgs& args, const QueryBlock& block, int first_row,
                                    int first_d, Tile<T> (&q)[kKeyTiles]) {
    const T* rows[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      rows[r] = static_cast<const T*>(args.q) +
                int64_t{args.Locate(block, first_row + TileRow(r)).index} * args.cache.head_dim;
    }
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      Accumulator values = {};
#pragma unroll
      for (int e = 0; e < kLaneElements; e += 2) {
        const int d = i * kSliceStep + first_d + TileColumn(e);
        const Floats<2> pair =
            d < args.cache.head_dim ? gpu::Load<2>(rows[RowSlot(e)] + d) : Splat<2>(0);
        values.x[e] = pair[0], values.x[e + 1] = pair[1];
      }
      q[i] = ToTile<T>(values);
    }
  }

  // Each slice must get the same bits, so all add in one order.
  JK_DEVICE static Accumulator SumScores(Exchange& exchange, const Accumulator (&halves)[2]) {
#pragma unroll
    for (int e = 0; e < kLaneElements; e += 4) {
      Floats<4> own;
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i] = halves[0].x[e + i] + halves[1].x[e + i];
      exchange[e / 4][threadIdx.x] = Pack<float>(own);
    }
    __syncthreads();
    const int first = threadIdx.x / (kSlices * kWarpSize) * (kSlices * kWarpSize) + Lane();
    Floats<4> sums[kLaneElements / 4] = {};
#pragma unroll
    for (int i = 0; i < kLaneElements / 4 * kSlices; ++i)
      sums[i / kSlices] =
          sums[i / kSlices] + Unpack(exchange[i / kSlices][first + i % kSlices * kWarpSize]);
    return BitCast<Accumulator>(sums);
  }

  JK_DEVICE static void Publish(const TiledArgs& args, const QueryBlock& block, float* rows,
                                int first_d, TileSoftmax softmax, Accumulator (&out)[kValueTiles]) {
    const float scale = args.cache.v.Scale(block.kv_head);
#pragma unroll
    for (int i = 0; i < kValueTiles * kLanePairs; ++i) {
      const int t = i / kLanePairs, e = i % kLanePairs * 2;
      Store(rows + TileRow(RowSlot(e)) * kRowFloats + t * kSliceStep + first_d + TileColumn(e),
            Floats<2>{{out[t].x[e] * scale, out[t].x[e + 1] * scale}});
    }
    softmax.Reduce();
    const RowFactors spoilt = Spoilt(out);
    // Any slice may mark a row as unfinished, so they take turns.
#pragma unroll 1
    for (int turn = 0; turn < kSliceStep; turn += kTile) {
#pragma unroll
      for (int r = 0; turn == first_d && TileColumn(0) == 0 && r < kLaneRows; ++r) {
        float* sums = rows + TileRow(r) * kRowFloats + kWideValueDim;
        if (turn == 0) Store(sums, Floats<2>{{softmax.rows[r].peak, softmax.rows[r].total}});
        if (args.starts && spoilt.of[r] != 0) sums[0] = UnfinishedLse();
      }
      if (!args.starts) break;
      __syncthreads();
    }
  }
};

template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    WidePrefillKernel(const JK_GRID_CONSTANT TiledArgs args, const JK_GRID_CONSTANT Splits splits) {
  PrefillWideBlock<S>(args, splits, DynamicShared<char>());
}

}  // namespace

bool AttendWide(const Device& device, const TiledArgs& args) {
  const PagedCache& cache = args.cache;
  if (cache.head_dim > kWideKeyDim || cache.value_dim > kWideValueDim || !args.whole_query_chunks)
    return false;
  if (args.sequences == 0 || LatentOnHopper(device, args)) return true;
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    using Many = Wide<T, sizeof(T) == 2 && kWarpSize == 32 ? 2 : 1>;
    args.group > kTile ? decode::LaunchDecode<Many>(device, args)
                       : decode::LaunchDecode<Wide<T, 1>>(device, args);
    LaunchWidePrefill<Many>(WidePrefillKernel<Many>, device, args);
  });
  return true;
}

}  // namespace jk::gpu
