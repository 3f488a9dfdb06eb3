// Reductions and elementary functions on vectors.
#pragma once

#include "cpu/simd.h"

namespace jk::cpu {

JK_INLINE Floats Abs(Floats v) { return Floats(Ints(v) & 0x7fffffff); }

// These give b where either is NaN.
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC makes two instructions of the general form.
JK_INLINE Floats Larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
JK_INLINE Floats Smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#else
JK_INLINE Floats Larger(Floats a, Floats b) { return a > b ? a : b; }
JK_INLINE Floats Smaller(Floats a, Floats b) { return a < b ? a : b; }
#endif

template <int kMask = kLanes / 2, typename Combine>
JK_INLINE float Reduce(Floats v, Combine combine) {
  if constexpr (kMask == 0) {
    return v[0];
  } else {
    return Reduce<kMask / 2>(combine(v, Exchange<kMask>(v)), combine);
  }
}

JK_INLINE float Sum(Floats v) {
  return Reduce(v, [](Floats a, Floats b) JK_LAMBDA { return a + b; });
}

// Lane i of the result is the sum of the lanes of sums[i].
template <int kHalf = kLanes / 2>
JK_INLINE Floats SumEach(Floats (&sums)[kLanes]) {
  if constexpr (kHalf == 0) {
    return sums[0];
  } else {
    const Ints upper = (LaneIds() & kHalf) != 0;
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      const Floats a = sums[i], b = sums[i + kHalf];
      sums[i] = (upper ? b : a) + Exchange<kHalf>(upper ? a : b);
    }
    return SumEach<kHalf / 2>(sums);
  }
}

JK_INLINE float Largest(Floats v) {
  return Reduce(v, [](Floats a, Floats b) JK_LAMBDA { return Larger(a, b); });
}

// Whether a comparison holds in any lane.
JK_INLINE bool AnyLane(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  using Pair = uint64_t __attribute__((vector_size(16)));
  return Pair(mask)[0] | Pair(mask)[1];
#endif
}

// The lanes of v that ForVectors counts, and `filler` in the others.
JK_INLINE Floats Padded(Floats v, Whole, float) { return v; }
JK_INLINE Floats Padded(Floats v, int count, float filler) {
  return LaneIds() < count ? v : Splat(filler);
}

// The sum of term(i, count) over the vectors of [0, n). Four accumulators hide the adder's latency.
template <typename Term>
JK_INLINE float SumVectors(int64_t n, Term&& term) {
  Floats a{}, b{}, c{}, d{};
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    a += term(i, Whole{});
    b += term(i + kLanes, Whole{});
    c += term(i + 2 * kLanes, Whole{});
    d += term(i + 3 * kLanes, Whole{});
  }
  ForVectors(n - i, [&](int64_t j, auto count) JK_LAMBDA { a += term(i + j, count); });
  return Sum((a + b) + (c + d));
}

// e^x to about 2 ulp. It is exactly 0 below -87.7, infinite above 88.4, and keeps NaN.
JK_INLINE Floats Exp(Floats x) {
  x = Smaller(Splat(89.0f), Larger(Splat(-88.0f), x));
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds, and leaves n + 127 in the low bits.
  constexpr float kRounder = 12582912.0f + 127.0f;
  const Floats shifted = x * kLog2E + kRounder, n = shifted - kRounder;
  const Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  return (series * r + 1.0f) * Floats(Uints(shifted) << 23);
}

JK_INLINE Floats Sigmoid(Floats x) { return 1.0f / (1.0f + Exp(-x)); }

JK_INLINE Floats Tanh(Floats x) {
  const Floats square = x * x;
  Floats series = square * (62.0f / 2835) - 17.0f / 315;
  series = (series * square + 2.0f / 15) * square - 1.0f / 3;
  return square < 0.09f ? x + x * square * series : 1.0f - 2.0f / (Exp(x + x) + 1.0f);
}

}  // namespace jk::cpu
