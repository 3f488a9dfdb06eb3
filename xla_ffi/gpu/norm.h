// The pieces of RMS normalisation that several kernels share.
#pragma once

#include "gpu/vector.h"

namespace jk::gpu {

template <int N>
JK_DEVICE float Dot(const Floats<N>& a, const Floats<N>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += a[i] * b[i];
  return sum;
}

template <int N>
JK_DEVICE Floats<N> operator+(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] += b[i];
  return a;
}

template <int N>
JK_DEVICE Floats<N> operator*(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] *= b[i];
  return a;
}

template <int N>
JK_DEVICE Floats<N> operator*(const Floats<N>& a, float b) {
  return a * Splat<N>(b);
}

// So that one reduction can carry several sums.
template <int N>
JK_DEVICE Floats<N> ShuffleXor(Floats<N> v, int mask) {
#pragma unroll
  for (int i = 0; i < N; ++i) v[i] = ShuffleXor(v[i], mask);
  return v;
}

// Ignores NaN, unless all are.
template <int N>
JK_DEVICE float LargestMagnitude(const Floats<N>& v) {
  float largest = fabsf(v[0]);
#pragma unroll
  for (int i = 1; i < N; ++i) largest = fmaxf(largest, fabsf(v[i]));
  return largest;
}

// weight + offset, or 1 without a weight.
template <int N>
JK_DEVICE Floats<N> Gain(AnyFloats weight, float offset, int64_t i) {
  return weight ? Load<N>(weight, i) + Splat<N>(offset) : Splat<N>(1.0f);
}

}  // namespace jk::gpu
