// What tiles cannot do, a row to a warp: padding, heads that no other kernel takes, and rows
// beside a masked value that is not finite. It reads only the keys that a row sees.
#include "attention/gpu_softmax.h"
#include "gpu/reduce.h"
#include "ops/paged_attention/gpu.h"

namespace jk::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kElementsPerLane = 8;
constexpr int kRowsPerLane = 4;  // when looking for unfinished ones

JK_DEVICE void FillRow(const TiledArgs& args, int index, float value, float lse) {
  const int value_dim = args.cache.value_dim;
  for (int d = Lane(); d < value_dim; d += kWarpSize) {
    StoreElement(args.out, args.dtype, int64_t{index} * value_dim + d, value);
  }
  if (Lane() == 0) args.lse[index] = lse;
}

JK_DEVICE float Score(const TiledArgs& args, int index, int kv_head, int page, int slot) {
  const PagedCache& cache = args.cache;
  if (!InRange(page, cache.pages)) return NaN();
  const AnyFloats q{args.q, args.dtype};
  const int64_t query = int64_t{index} * cache.head_dim, key = cache.k.Row(kv_head, page, slot);
  float dot = 0;
  for (int d = 0; d < cache.head_dim; ++d) {
    dot += q[query + d] * ReadElement(cache.k, cache.dtype, key + cache.k.Element(d));
  }
  const float z = dot * cache.k.Scale(kv_head) * args.scale;
  return args.softcap > 0 ? args.softcap * tanhf(z / args.softcap) : z;
}

// Lanes take a key each for the scores, then elements of the head for the values.
JK_DEVICE void AttendRow(const TiledArgs& args, int index) {
  const PagedCache& cache = args.cache;
  const int token = index / args.heads, head = index % args.heads, kv_head = head / args.group;
  const int s = args.LastSequence(token / args.tokens * args.sequences, args.LiveSequences(),
                                  [&](int s) { return args.Describe(s).first_token <= token; });
  const Sequence sequence = args.Describe(s);
  if (sequence.bad) return FillRow(args, index, NaN(), NaN());
  const int position = sequence.length - sequence.queries + token - sequence.first_token;
  const int end = args.EndKey(position);

  for (int first_d = 0; first_d < cache.value_dim; first_d += kElementsPerLane * kWarpSize) {
    float out[kElementsPerLane] = {};
    Normalizer sums = {-Infinity(), 0};
    for (int first_key = args.FirstKey(token, position); first_key < end; first_key += kWarpSize) {
      const int key = first_key + Lane();
      const bool visible = key < end;
      const int page = visible ? args.PageOf(s, key / cache.page_size) : -1;
      float z = visible ? Score(args, index, kv_head, page, key % cache.page_size) : -Infinity();
      if (visible && args.slopes) z += args.slopes[head] * (key - position);
      z *= kLog2E;

      const float old_peak = sums.peak;
      sums.peak = fmaxf(old_peak, WarpReduce(z, Maximum{}));
      const float decay = FastExp2(old_peak - sums.Base()), weight = FastExp2(z - sums.Base());
      sums.total = sums.total * decay + WarpReduce(weight, Plus{});
#pragma unroll
      for (float& x : out) x *= decay;
#pragma unroll 1
      for (int lane = 0; lane < Min(kWarpSize, end - first_key); ++lane) {
        const int its_page = Shuffle(page, lane);
        const float its_weight = Shuffle(weight, lane);
        if (!InRange(its_page, cache.pages)) continue;
        const int64_t row = cache.v.Row(kv_head, its_page, (first_key + lane) % cache.page_size);
#pragma unroll
        for (int i = 0; i < kElementsPerLane; ++i) {
          if (const int d = first_d + i * kWarpSize + Lane(); d < cache.value_dim) {
            out[i] += its_weight * ReadElement(cache.v, cache.dtype, row + cache.v.Element(d));
          }
        }
      }
    }
    const float factor = sums.Reciprocal(args.sinks, head) * cache.v.Scale(kv_head);
#pragma unroll
    for (int i = 0; i < kElementsPerLane; ++i) {
      if (const int d = first_d + i * kWarpSize + Lane(); d < cache.value_dim) {
        const float x = sums.total == 0 ? 0 : out[i] * factor;
        StoreElement(args.out, args.dtype, int64_t{index} * cache.value_dim + d, x);
      }
    }
    if (Lane() == 0) args.lse[index] = sums.Lse();
  }
}

JK_INLINE int RowsPerWarp(bool every_row) { return every_row ? 1 : kRowsPerLane * kWarpSize; }

__global__ void __launch_bounds__(kWarps* kWarpSize)
    FinishRowsKernel(const JK_GRID_CONSTANT TiledArgs args, bool every_row) {
  const int rows = args.tokens * args.heads,
            warps_per_batch = CeilDiv(rows, RowsPerWarp(every_row));
  const int warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize, batch = warp / warps_per_batch;
  if (batch >= args.batches) return;
  const int first = warp % warps_per_batch * RowsPerWarp(every_row);
  const int end = Min(first + RowsPerWarp(every_row), rows);
  unsigned unfinished = every_row;  // a bit for each of this lane's rows
#pragma unroll
  for (int i = 0; i < kRowsPerLane; ++i) {
    const int row = first + i * kWarpSize + Lane();
    if (!every_row && row < end)
      unfinished |= (args.lse[batch * rows + row] == UnfinishedLse()) << i;
  }

  bool malformed = false;
  int first_padding = rows;
  if (args.starts) {
    const int32_t* starts = args.starts + batch * (args.sequences + 1);
    const int sequences = args.LiveSequences();
    for (int i = Lane(); i <= sequences; i += kWarpSize) malformed |= args.BadStart(starts, i);
    malformed = Ballot(malformed) != 0;
    first_padding = malformed ? 0 : starts[sequences] * args.heads;
  }
  if (Ballot(unfinished != 0) == 0 && end <= first_padding) return;
  for (int row = first; row < end; ++row) {
    const bool redo =
        Shuffle(unfinished, (row - first) % kWarpSize) >> (row - first) / kWarpSize & 1;
    if (row < first_padding && !redo) continue;
    if (row < first_padding) {
      AttendRow(args, batch * rows + row);
    } else {
      FillRow(args, batch * rows + row, malformed ? NaN() : 0, malformed ? NaN() : -Infinity());
    }
  }
}

}  // namespace

void FinishRows(const Device& device, const TiledArgs& args, bool every_row) {
  const int64_t warps = CeilDiv(args.tokens * args.heads, RowsPerWarp(every_row));
  Launch(FinishRowsKernel, {Blocks(args.batches * warps, kWarps), kWarps * kWarpSize}, device, args,
         every_row);
}

}  // namespace jk::gpu
