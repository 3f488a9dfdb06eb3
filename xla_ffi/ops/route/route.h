// A router's choice of experts for each token, and the gradient of their weights.
#pragma once

#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

inline constexpr int kMaxRoutedExperts = 4096;  // A token's scores are held at once.
// Keeps scores that have all underflowed from dividing by zero.
inline constexpr float kLeastScoreSum = 1e-30f;

// Candidates are compared as integers, so that they have an order whatever they hold.
inline constexpr int32_t kExcluded = INT32_MIN;

// NaN comes first, so that it reaches the weights. RankOfBits is its own inverse.
JK_INLINE int32_t RankOfBits(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
JK_INLINE int32_t RankOf(float x) { return x != x ? INT32_MAX : RankOfBits(BitCast<int32_t>(x)); }

// The rank of the sum of a group's two best candidates.
JK_INLINE int32_t RankOfGroup(const int32_t* ranks, int size) {
  int32_t first = ranks[0], second = kExcluded;
  for (int i = 1; i < size; ++i) {
    second = Max(second, Min(first, ranks[i])), first = Max(first, ranks[i]);
  }
  if (size == 1) return first;
  return RankOf(BitCast<float>(RankOfBits(first)) + BitCast<float>(RankOfBits(second)));
}

struct RouteArgs {
  int64_t tokens;
  int experts, top_k, groups, top_groups;
  bool sigmoid, renormalize;
  float scale;
  AnyFloats logits, choice_bias;
  int32_t* ids;
  float* weights;  // The forward pass has this; the backward pass has the other two.
  const float* weights_grad;
  void* logits_grad;

  // The forward pass wrote these, but the backward pass may be given any.
  JK_INLINE int Chosen(int64_t token, int k) const {
    return Min<uint32_t>(ids[token * top_k + k], experts - 1);
  }

  // What a token's chosen scores are multiplied by.
  JK_INLINE float Factor(int64_t token, const float* scores) const {
    float sum = kLeastScoreSum;
    for (int k = 0; renormalize && k < top_k; ++k) sum += scores[Chosen(token, k)];
    return renormalize ? 1 / sum : 1;
  }

  // Sets `direct`, which is zero, at the chosen experts. The gradient of logit i is then
  // direct[i] - scores[i] * the result.
  JK_INLINE float Pull(int64_t token, const float* scores, float* direct) const {
    const float* given = weights_grad + token * top_k;
    const float factor = Factor(token, scores);
    float mean = 0, total = 0;
    for (int k = 0; renormalize && k < top_k; ++k) {
      mean += given[k] * (scores[Chosen(token, k)] * factor);
    }
    for (int k = 0; k < top_k; ++k) {
      const float s = scores[Chosen(token, k)], by_log = scale * (given[k] - mean) * (s * factor);
      direct[Chosen(token, k)] = sigmoid ? by_log * (1 - s) : by_log;
      total += by_log;
    }
    return sigmoid ? 0 : total;
  }
};

void Route(const Device& device, const RouteArgs& args);

}  // namespace jk
