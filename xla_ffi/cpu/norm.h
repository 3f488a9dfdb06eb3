// The pieces of RMS normalisation that several kernels share.
#pragma once

#include <cmath>

#include "cpu/math.h"
#include "cpu/two.h"

namespace jk::cpu {

// The lanes add up to the sum of the squares.
template <typename T>
JK_INLINE Floats Squares(const T* x, int64_t width) {
  Floats a{}, b{}, c{}, d{};
  int64_t done = 0;
  for (; done + 4 * kLanes <= width; done += 4 * kLanes) {
    const Two u = LoadTwo(x + done), v = LoadTwo(x + done + 2 * kLanes);
    a += u.a * u.a, b += u.b * u.b, c += v.a * v.a, d += v.b * v.b;
  }
  ForVectors(width - done, [&](int64_t i, auto count) JK_LAMBDA {
    const Floats v = Load(x + done + i, count);
    a += v * v;
  });
  return (a + b) + (c + d);
}

template <typename T>
JK_INLINE float InverseRms(const T* x, int64_t width, float eps) {
  return 1.0f / std::sqrt(Sum(Squares(x, width)) / width + eps);
}

// The same for up to kLanes short rows, one to a lane, which share a square root and a division.
template <typename T>
JK_INLINE void InverseRmsOfEach(const T* x, int rows, int width, float eps, float (&to)[kLanes]) {
  Floats squares[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    squares[i] = i < rows ? Squares(x + int64_t{i} * width, width) : Floats{};
  }
  Store(to, SumEach(squares) / static_cast<float>(width) + eps);
#pragma GCC unroll 1  // so that it is vectorised
  for (float& value : to) value = 1.0f / std::sqrt(value);
}

// weight + offset, or 1 without a weight.
template <typename Count>
JK_INLINE Floats Gain(AnyFloats weight, float offset, int64_t i, Count count) {
  return weight ? Load(weight, i, count) + offset : Splat(1.0f);
}

template <typename T>
JK_INLINE void Add(const T* a, const T* b, T* sum, int64_t width) {
  int64_t done = 0;
  for (; done + 2 * kLanes <= width; done += 2 * kLanes) {
    const Two u = LoadTwo(a + done), v = LoadTwo(b + done);
    StoreTwo(sum + done, {u.a + v.a, u.b + v.b});
  }
  ForVectors(width - done, [&](int64_t i, auto count) JK_LAMBDA {
    Store(sum + done + i, Load(a + done + i, count) + Load(b + done + i, count), count);
  });
}

}  // namespace jk::cpu
