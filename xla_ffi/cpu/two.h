// Two vectors of neighbouring elements, in the order that is cheapest to load and store. For
// bfloat16, the even ones and the odd ones come apart and go together with no shuffle.
#pragma once

#include "cpu/simd.h"

namespace jk::cpu {

struct Two {
  Floats a, b;
};

template <typename T>
JK_INLINE Two LoadTwo(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Uints bits = detail::Read<Uints>(from);
    return {Floats(bits << 16), Floats(bits & 0xffff0000)};
  } else {
    return {Load(from), Load(from + kLanes)};
  }
}

// Any NaN in v must be quiet, as the results of arithmetic are.
template <typename T>
JK_INLINE void StoreTwo(T* to, Two v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // Rounds all 16 at once. The carry out of low + 0x7fff + (high & 1) is the average's top bit.
    using Shorts = uint16_t __attribute__((vector_size(32)));
    const __m256i high = _mm256_blend_epi16(__m256i(Uints(v.a) >> 16), __m256i(v.b), 0xaa);
    const __m256i low = _mm256_blend_epi16(__m256i(v.a), __m256i(Uints(v.b) << 16), 0xaa);
    const __m256i average = _mm256_avg_epu16(low, __m256i((Shorts(high) & 1) | 0x7ffe));
    // Saturation and the maximum keep the NaNs 0x7fff and 0xffff from wrapping around.
    const __m256i rounded = _mm256_adds_epi16(high, _mm256_srli_epi16(average, 15));
    detail::Write(to, _mm256_max_epu16(rounded, high));
#else
    detail::Write(to, RoundHighHalf(v.a) >> 16 | (RoundHighHalf(v.b) & 0xffff0000));
#endif
  } else {
    Store(to, v.a), Store(to + kLanes, v.b);
  }
}

}  // namespace jk::cpu
