// Four lanes share a head. Each has 16 adjacent elements of either half, so five of the transform's
// seven stages stay in its registers.
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "gpu/rotation.h"
#include "gpu/vector.h"
#include "ops/dsv4_indexer_q/dsv4_indexer_q.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kWidth = IndexerArgs::kWidth, kLanes = 4, kOwn = 16, kRuns = 32;

// Turns those of the elements from `first` on that are rotated, for any rotary size.
JK_DEVICE void TurnTail(const Rotation& rotation, int32_t position, int first, Floats<kOwn>& v) {
#pragma unroll
  for (int i = 0; i < kOwn; i += 2) {
    if (first + i < rotation.offset) continue;
    const Angles<1> angle = ReadRow<1>(rotation, position, (first + i - rotation.offset) / 2);
    TurnPair(v[i], v[i + 1], angle.cos[0], angle.sin[0]);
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

// A row of the block takes a run of one token's heads. With kHalfTurned, exactly the second half of
// a head is rotated, as in the model, and the angles stay in registers.
template <typename T, bool kHalfTurned>
__global__ void __launch_bounds__(kLanes* kRuns)
    IndexerKernel(const IndexerArgs args, Divisor runs, int run) {
  const uint32_t index = blockIdx.x * kRuns + threadIdx.y, token = runs.Quotient(index);
  const int first_head = (index - token * runs.value) * run;
  const int count = token < args.tokens ? Min<int>(run, args.heads - first_head) : 0;
  const int first = threadIdx.x * kOwn, second = first + kWidth / 2;
  int64_t head = count > 0 ? token * args.heads + first_head : 0;
  const T* q = static_cast<const T*>(args.q) + head * kWidth;

  auto next_low = LoadPacked<kOwn>(q + first), next_high = LoadPacked<kOwn>(q + second);
  const int32_t position = args.rotation.Position(count > 0 ? token : 0);
  Angles<kOwn / 2> angles;
  if constexpr (kHalfTurned) angles = ReadRow<kOwn / 2>(args.rotation, position, first / 2);

#pragma unroll 1
  for (int h = 0; h < run; ++h, ++head) {
    Floats<kOwn> low = Unpack(next_low), high = Unpack(next_high);
    q += kWidth;
    if (h + 1 < count) {
      next_low = LoadPacked<kOwn>(q + first), next_high = LoadPacked<kOwn>(q + second);
    }
    if constexpr (kHalfTurned) {
      TurnAdjacent(high, angles);
    } else {
      TurnTail(args.rotation, position, first, low),
          TurnTail(args.rotation, position, second, high);
    }
    const float weight = h < count ? args.weights[head] : 0;
    HadamardOfHalf(low), HadamardOfHalf(high);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) Butterfly(low[i], high[i]);

    // One NaN makes the whole transform NaN, and so its largest magnitude too.
    const float amax = fmaxf(LargestMagnitude(low), LargestMagnitude(high));
    const float scale = IndexerArgs::Scale(WarpReduce(amax, Maximum{}, kLanes));
    if (h >= count) continue;
    const float factor = FastDivide(IndexerArgs::kUnitary, scale);
    Store(args.q_fp8 + head * kWidth + first, low * factor);
    Store(args.q_fp8 + head * kWidth + second, high * factor);
    if (threadIdx.x == 0) args.weights_out[head] = weight * args.weight_scale * scale;
  }
}

}  // namespace

void Dsv4IndexerQ(const Device& device, const IndexerArgs& args) {
  RequireAligned(args.q, args.q_fp8, args.rotation.table.data);
  const int run = args.tokens * args.heads >= 4096 * Multiprocessors() ? 8 : 1;
  const unsigned runs = Blocks(args.heads, run), rows = Blocks(args.tokens * runs, 1);
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    Launch(args.rotation.size == kWidth / 2 ? IndexerKernel<T, true> : IndexerKernel<T, false>,
           {Blocks(rows, kRuns), dim3(kLanes, kRuns)}, device, args, Divisor(runs), run);
  });
}

}  // namespace jk
