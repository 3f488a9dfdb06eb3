// The pieces of RMS normalisation that several kernels share.
#pragma once

#include <cmath>

#include "cpu/math.h"

namespace jk::cpu {

template <typename T>
JK_INLINE float InverseRms(const T* x, int64_t width, float eps) {
  const float squares = SumVectors(width, [&](int64_t i, auto count) JK_LAMBDA {
    const Floats v = Load(x + i, count);
    return v * v;
  });
  return 1.0f / std::sqrt(squares / width + eps);
}

// weight + offset, or 1 without a weight.
template <typename Count>
JK_INLINE Floats Gain(AnyFloats weight, float offset, int64_t i, Count count) {
  return weight ? Load(weight, i, count) + offset : Splat(1.0f);
}

template <typename T>
JK_INLINE void Add(const T* a, const T* b, T* sum, int64_t width) {
  ForVectors(width, [&](int64_t i, auto count) JK_LAMBDA {
    Store(sum + i, Load(a + i, count) + Load(b + i, count), count);
  });
}

}  // namespace jk::cpu
