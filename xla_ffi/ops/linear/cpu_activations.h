// Rounds activations to int8 in runs of 32, for integer dot products with quantised weights.
#pragma once

#include "cpu/blocks.h"
#include "cpu/math.h"

namespace jk::cpu {

struct RunScale {
  float scale;    // x = scale * code; not finite if any x is not
  float sums[2];  // of the rounded values in each group of kGroup, for the weights' offsets
};

template <int kGroup>
JK_INLINE RunScale RoundRun(AnyFloats x, int64_t offset, int8_t* codes) {
  constexpr int kVectors = kRun / kLanes;
  Floats values[kVectors], largest{}, poison{};
  for (int i = 0; i < kVectors; ++i) {
    values[i] = Load(x, offset + i * kLanes, Whole{});
    largest = Larger(Abs(values[i]), largest), poison += values[i] * 0.0f;
  }
  const float scale = Largest(largest) * (1.0f / 127), inverse = scale > 1e-37f ? 1 / scale : 0;
  // Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits.
  constexpr float kRounder = 12582912.0f;
  Floats sums[2] = {poison, poison};
  for (int i = 0; i < kVectors; ++i) {
    const Floats shifted = values[i] * inverse + kRounder;
    Narrow8(codes + i * kLanes, Uints(shifted) & 0xff);
    sums[i * kLanes / kGroup] += shifted - kRounder;
  }
  const float first = Sum(sums[0]) * scale;
  return {scale + first * 0.0f, {first, kGroup < kRun ? Sum(sums[1]) * scale : 0.0f}};
}

}  // namespace jk::cpu
