// A warp takes a token, whose scores and ranks lie in shared memory. Lane l looks after the
// entries l, l + kWarpSize, and so on.
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "gpu/strip.h"
#include "ops/route/route.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kMaxWarps = 4, kMaxSharedBytes = 3 * kMaxRoutedExperts * sizeof(float);

JK_INLINE int WordsOfWarp(const RouteArgs& args) { return 2 * args.experts + args.groups; }

JK_DEVICE void Score(const RouteArgs& args, int64_t token, float* scores) {
  float max = -Infinity(), sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < args.experts; i += kWarpSize) {
    const float x = args.logits[token * args.experts + i];
    scores[i] = args.sigmoid ? 1 / (1 + expf(-x)) : x, max = fmaxf(max, x);
  }
  if (args.sigmoid) return;
  max = WarpReduce(max, Maximum{});
  for (int i = threadIdx.x; i < args.experts; i += kWarpSize) {
    sum += scores[i] = expf(scores[i] - max);
  }
  const float inverse = 1 / WarpReduce(sum, Plus{});
  for (int i = threadIdx.x; i < args.experts; i += kWarpSize) scores[i] *= inverse;
}

// Excludes the first of the best, and returns its index.
JK_DEVICE int TakeBest(int32_t* ranks, int count) {
  int32_t own = kExcluded, index = INT32_MAX;
  for (int i = threadIdx.x; i < count; i += kWarpSize) {
    if (ranks[i] > own) own = ranks[i], index = i;
  }
  const int32_t best = WarpMax(own);
  index = -WarpMax(own == best ? -index : -INT32_MAX);
  if (index % kWarpSize == threadIdx.x) ranks[index] = kExcluded;
  return index;
}

JK_DEVICE void ExcludeGroups(const RouteArgs& args, int32_t* ranks, int32_t* groups) {
  const int size = args.experts / args.groups;
  SyncWarp();
  for (int g = threadIdx.x; g < args.groups; g += kWarpSize) {
    groups[g] = RankOfGroup(ranks + g * size, size);
  }
  for (int i = 0; i < args.top_groups; ++i) TakeBest(groups, args.groups);
  SyncWarp();
  for (int i = threadIdx.x; i < args.experts; i += kWarpSize) {
    if (groups[i / size] != kExcluded) ranks[i] = kExcluded;
  }
}

JK_DEVICE void Forward(const RouteArgs& args, int64_t token, const float* scores, int32_t* ranks) {
  for (int i = threadIdx.x; i < args.experts; i += kWarpSize) {
    ranks[i] = RankOf(args.choice_bias ? scores[i] + args.choice_bias[i] : scores[i]);
  }
  if (args.top_groups < args.groups) ExcludeGroups(args, ranks, ranks + args.experts);
  SyncWarp();
  const int64_t first = token * args.top_k;
  float sum = kLeastScoreSum;
  int own = 0;  // The lane's first choice, which it need not wait to read back.
#pragma unroll 1
  for (int k = 0; k < args.top_k; ++k) {
    const int id = TakeBest(ranks, args.experts);
    sum += scores[id];
    if (k == threadIdx.x) own = id;
    if (k % kWarpSize == threadIdx.x) args.ids[first + k] = id;
  }
  const float factor = args.renormalize ? 1 / sum : 1;
  for (int k = threadIdx.x; k < args.top_k; k += kWarpSize) {
    args.weights[first + k] =
        scores[k < kWarpSize ? own : args.ids[first + k]] * factor * args.scale;
  }
}

JK_DEVICE void Backward(const RouteArgs& args, int64_t token, const float* scores, float* direct,
                        const Rows& out) {
  for (int i = threadIdx.x; i < args.experts; i += kWarpSize) direct[i] = 0;
  SyncWarp();
  const float total = Shuffle(threadIdx.x == 0 ? args.Pull(token, scores, direct) : 0.0f, 0);
  SyncWarp();
  for (int i = threadIdx.x; i < args.experts; i += kWarpSize) {
    out.Visit(token, i, [&](auto* to) { Store(to, Splat<1>(direct[i] - scores[i] * total)); });
  }
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    RouteKernel(const RouteArgs args, const Rows logits_grad) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (token >= args.tokens) return;
  float* scores = DynamicShared<float>() + threadIdx.y * WordsOfWarp(args);
  Score(args, token, scores);
  if (args.logits_grad) return Backward(args, token, scores, scores + args.experts, logits_grad);
  Forward(args, token, scores, reinterpret_cast<int32_t*>(scores + args.experts));
}

// The forward pass of a softmax router with no bias or groups, with its scores in registers.
template <int kEach>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) SmallRouteKernel(const RouteArgs args) {
  AdmitNextKernel();
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int lane = threadIdx.x;
  const auto exists = [&](int i) { return i * kWarpSize + lane < args.experts; };
  const auto nearest = [&](int i) { return Min(i * kWarpSize + lane, args.experts - 1); };
  AwaitEarlierKernels();
  if (token >= args.tokens) return;
  Fetched<1> logits[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) logits[i].Read(args.logits, token * args.experts + nearest(i));
  float scores[kEach], max = -Infinity(), total = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    max = fmaxf(max, scores[i] = logits[i].Convert(args.logits.dtype)[0]);
  max = BitCast<float>(RankOfBits(WarpMax(RankOf(max))));
#pragma unroll
  for (int i = 0; i < kEach; ++i) total += scores[i] = exists(i) ? expf(scores[i] - max) : 0;
  const float inverse = 1 / WarpReduce(total, Plus{});
  int32_t ranks[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    scores[i] *= inverse, ranks[i] = exists(i) ? RankOf(scores[i]) : kExcluded;

  float sum = kLeastScoreSum, own_score = 0;
  int own = 0;
#pragma unroll 1
  for (int k = 0; k < args.top_k; ++k) {
    int32_t best = ranks[0], index = INT32_MAX;
#pragma unroll
    for (int32_t rank : ranks) best = Max(best, rank);
    best = WarpMax(best);
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i) index = ranks[i] == best ? i * kWarpSize + lane : index;
    index = -WarpMax(-index);
#pragma unroll
    for (int i = 0; i < kEach; ++i) ranks[i] = index == i * kWarpSize + lane ? kExcluded : ranks[i];
    const float score = BitCast<float>(best);
    sum += score;
    if (k == lane) own = index, own_score = score;
  }
  if (lane >= args.top_k) return;
  args.ids[token * args.top_k + lane] = own;
  args.weights[token * args.top_k + lane] =
      own_score * (args.renormalize ? 1 / sum : 1) * args.scale;
}

}  // namespace

void Route(const Device& device, const RouteArgs& args) {
  const bool is_usual = !args.logits_grad && !args.sigmoid && !args.choice_bias &&
                        args.top_groups == args.groups && args.top_k <= kWarpSize;
  if (is_usual && args.experts <= 16 * kWarpSize) {
    return LaunchEarly(args.experts <= 4 * kWarpSize ? SmallRouteKernel<4> : SmallRouteKernel<16>,
                       {Blocks(args.tokens, kMaxWarps), dim3(kWarpSize, kMaxWarps)}, device, args);
  }
  const size_t bytes = WordsOfWarp(args) * sizeof(float);
  const unsigned warps = Min<size_t>(kMaxWarps, kMaxSharedBytes / bytes);
  LaunchEarly(RouteKernel, {Blocks(args.tokens, warps), dim3(kWarpSize, warps), warps * bytes},
              device, args, Rows(args.logits_grad, args.logits.dtype, args.experts));
}

}  // namespace jk
