// Four lanes share a head. Each has 16 adjacent elements of either half, so five of the transform's
// seven stages stay in its registers.
#include "gpu/index.h"
#include "gpu/norm.h"
#include "gpu/reduce.h"
#include "gpu/rotation.h"
#include "ops/dsv4_indexer_q/dsv4_indexer_q.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kWidth = IndexerArgs::kWidth, kLanes = 4, kOwn = 16, kHeads = 32;

// Turns those of the elements from `first` on that are rotated, kPairs pairs to a table read.
template <int kPairs>
JK_DEVICE void TurnTail(const Rotation& rotation, int64_t row, int first, Floats<kOwn>& v) {
#pragma unroll
  for (int i = 0; i < kOwn; i += 2 * kPairs) {
    if (first + i < rotation.offset) continue;
    const auto angles = ReadRow<kPairs>(rotation, row, (first + i - rotation.offset) / 2);
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
      TurnPair(v[i + 2 * p], v[i + 2 * p + 1], angles.cos[p], angles.sin[p]);
    }
  }
}

JK_DEVICE void Butterfly(float& a, float& b) {
  const float difference = a - b;
  a += b, b = difference;
}

JK_DEVICE void HadamardOfHalf(Floats<kOwn>& v) {
#pragma unroll
  for (int gap = 1; gap < kOwn; gap *= 2) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (!(i & gap)) Butterfly(v[i], v[i + gap]);
    }
  }
#pragma unroll
  for (int gap = 1; gap < kLanes; gap *= 2) {
    const float sign = threadIdx.x & gap ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) v[i] = fmaf(v[i], sign, ShuffleXor(v[i], gap));
  }
}

template <typename T, int kPairs>
__global__ void __launch_bounds__(kLanes* kHeads)
    IndexerKernel(const IndexerArgs args, Divisor heads) {
  const uint32_t wanted = blockIdx.x * kHeads + threadIdx.y;
  const int64_t head = Min<uint32_t>(wanted, args.tokens * args.heads - 1);
  const int first = threadIdx.x * kOwn, second = first + kWidth / 2;
  const T* q = static_cast<const T*>(args.q) + head * kWidth;
  const auto packed_low = LoadPacked<kOwn>(q + first), packed_high = LoadPacked<kOwn>(q + second);
  const int64_t row = args.rotation.RowStart(heads.Quotient(head), 0);
  const float weight = args.weights[head];

  Floats<kOwn> low = Unpack(packed_low), high = Unpack(packed_high);
  TurnTail<kPairs>(args.rotation, row, first, low);
  TurnTail<kPairs>(args.rotation, row, second, high);
  HadamardOfHalf(low), HadamardOfHalf(high);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) Butterfly(low[i], high[i]);

  // One NaN makes the whole transform NaN, and so its largest magnitude too.
  const float amax = fmaxf(LargestMagnitude(low), LargestMagnitude(high));
  const float scale = IndexerArgs::Scale(WarpReduce(amax, Maximum{}, kLanes));
  if (wanted != head) return;
  const float factor = IndexerArgs::kUnitary / scale;
  Store(args.q_fp8 + head * kWidth + first, low * factor);
  Store(args.q_fp8 + head * kWidth + second, high * factor);
  if (threadIdx.x == 0) args.weights_out[head] = weight * args.weight_scale * scale;
}

}  // namespace

void Dsv4IndexerQ(const Device& device, const IndexerArgs& args) {
  RequireAligned(args.q, args.q_fp8, args.rotation.table.data);
  const unsigned rows = Blocks(args.tokens * args.heads, 1);
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    Launch(args.rotation.size % kOwn == 0 ? IndexerKernel<T, kOwn / 2> : IndexerKernel<T, 1>,
           {Blocks(rows, kHeads), dim3(kLanes, kHeads)}, device, args, Divisor(args.heads));
  });
}

}  // namespace jk
