// A thread takes whole tokens, and finds each choice by one pass over the token's ranks.
#include <algorithm>

#include "cpu/math.h"
#include "cpu/threads.h"
#include "ops/route/route.h"

namespace jk {
namespace {

using namespace cpu;

// Writes whole vectors.
void Score(const RouteArgs& args, int64_t token, float* scores) {
  Floats largest = Splat(-Infinity()), sum{};
  ForVectors(args.experts, [&](int64_t i, auto count) JK_LAMBDA {
    const Floats x = Padded(Load(args.logits, token * args.experts + i, count), count, -Infinity());
    Store(scores + i, args.sigmoid ? 1.0f / (1.0f + Exp(-x)) : x);
    largest = Larger(x, largest);
  });
  if (args.sigmoid) return;
  const float max = Largest(largest);
  for (int i = 0; i < args.experts; i += kLanes) {
    const Floats e = Exp(Load(scores + i) - max);
    Store(scores + i, e), sum += e;
  }
  const float inverse = 1 / Sum(sum);
  for (int i = 0; i < args.experts; i += kLanes) Store(scores + i, Load(scores + i) * inverse);
}

// Excludes the first of the best, and returns its index. `ranks` is padded to whole vectors.
int TakeBest(int32_t* ranks, int count) {
  Ints best = kExcluded - Ints{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints some = detail::Read<Ints>(ranks + i);
    best = some > best ? some : best;
  }
  const auto larger = [](Floats a, Floats b) JK_LAMBDA { return Ints(a) > Ints(b) ? a : b; };
  const int32_t wanted = BitCast<int32_t>(Reduce(Floats(best), larger));
  int index = 0;
  while (!AnyLane(detail::Read<Ints>(ranks + index) == wanted)) index += kLanes;
  while (ranks[index] != wanted) ++index;
  ranks[index] = kExcluded;
  return index;
}

void ExcludeGroups(const RouteArgs& args, int32_t* ranks) {
  const int size = args.experts / args.groups;
  int32_t groups[kMaxRoutedExperts + kLanes];
  for (int g = 0; g < args.groups; ++g) groups[g] = RankOfGroup(ranks + g * size, size);
  std::fill_n(groups + args.groups, kLanes, kExcluded);
  for (int i = 0; i < args.top_groups; ++i) TakeBest(groups, args.groups);
  for (int g = 0; g < args.groups; ++g) {
    if (groups[g] != kExcluded) std::fill_n(ranks + g * size, size, kExcluded);
  }
}

void Forward(const RouteArgs& args, int64_t token, const float* scores) {
  int32_t ranks[kMaxRoutedExperts + kLanes];
  ForVectors(args.experts, [&](int64_t i, auto count) JK_LAMBDA {
    Floats x = Load(scores + i);
    if (args.choice_bias) x += Load(args.choice_bias, i, count);
    detail::Write(ranks + i, x != x ? INT32_MAX : Ints(x) < 0 ? Ints(x) ^ INT32_MAX : Ints(x));
  });
  std::fill_n(ranks + args.experts, kLanes, kExcluded);
  if (args.top_groups < args.groups) ExcludeGroups(args, ranks);
  const int64_t first = token * args.top_k;
  for (int k = 0; k < args.top_k; ++k) args.ids[first + k] = TakeBest(ranks, args.experts);
  const float factor = args.Factor(token, scores);
  for (int k = 0; k < args.top_k; ++k) {
    args.weights[first + k] = scores[args.ids[first + k]] * factor * args.scale;
  }
}

void Backward(const RouteArgs& args, int64_t token, const float* scores) {
  float direct[kMaxRoutedExperts];
  std::fill_n(direct, CeilDiv(args.experts, kLanes) * kLanes, 0.0f);
  const float total = args.Pull(token, scores, direct);
  VisitFloat(args.logits.dtype, [&](auto type) {
    auto* out = static_cast<decltype(type)*>(args.logits_grad) + token * args.experts;
    ForVectors(args.experts, [&](int64_t i, auto count) JK_LAMBDA {
      Store(out + i, Load(direct + i) - Load(scores + i) * total, count);
    });
  });
}

}  // namespace

void Route(const Device& device, const RouteArgs& args) {
  const int64_t cost = args.experts * args.top_k + 256;
  ParallelFor(device, args.tokens, cost, [&](int64_t begin, int64_t end) {
    float scores[kMaxRoutedExperts];
    for (int64_t token = begin; token < end; ++token) {
      Score(args, token, scores);
      (args.logits_grad ? Backward : Forward)(args, token, scores);
    }
  });
}

}  // namespace jk
