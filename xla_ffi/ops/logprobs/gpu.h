// The arithmetic of logprobs.h on a GPU.
#pragma once

#include "gpu/vendor.h"
#include "ops/logprobs/logprobs.h"

namespace jk::gpu {

JK_DEVICE float Exponential(float d) { return FastExp2(d * kLog2E); }

JK_DEVICE float Capped(float x, float cap) { return cap ? tanhf(x / cap) * cap : x; }

// It keeps NaN. While all that a thread has seen is -inf, so is d.
JK_DEVICE float Exponent(float c, float max, float rate) {
  const float d = (c - (max == -Infinity() ? 0 : max)) * rate;
  return d < kLowestExponent ? kLowestExponent : d;
}

// The same sums about a larger maximum, which adds a constant to every d.
JK_DEVICE Moments Rebased(Moments m, float max, float rate) {
  const float shift = Exponent(m.max, max, rate), factor = Exponential(shift);
  const float first = m.first + shift * m.total;
  return {max, factor * m.total, factor * first, factor * (m.second + shift * (m.first + first))};
}

// The results alone, with the bits that HeadLogprobs gives for the same logits.
void LogprobsByParts(const Device& device, const LogprobsArgs& args);

}  // namespace jk::gpu
