// Vectors of bytes, and their dot products in fours: lane i sums bytes 4i to 4i + 3.
#pragma once

#include "cpu/simd.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace jk::cpu {

template <typename T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

// As wide as V, with elements of type T.
template <typename T, typename V>
using Like = typename VectorOf<T, sizeof(V)>::Type;

// Keeps the compiler from reordering a chain of integer sums, which would spill its terms.
JK_INLINE void KeepInRegister(Ints& sum) {
#if defined(__SSE2__)
  asm("" : "+v"(sum));
#elif defined(__aarch64__)
  asm("" : "+w"(sum));
#endif
}

// A product policy multiplies weight bytes by int8 activations in [-127, 127]. `Add` may gather
// kDepth products in one vector before `Widen` turns that into int32 lanes.

#if defined(__AVX2__)

template <typename V>
JK_INLINE V PairProducts(V unsigned_bytes, V signed_bytes) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) {
    return V(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
  } else
#endif
    return V(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

// Weights from 0 to 2^kBits - 1. Pairs of products add up in int16 for as long as they must fit.
template <int kBits>
struct UnsignedProduct {
  static constexpr int kDepth = 128 >> kBits, kOffset = 0;

  template <typename V>
  static JK_INLINE V Add(V sums, V w, V x) {
    return V(Like<int16_t, V>(sums) + Like<int16_t, V>(PairProducts(w, x)));
  }

  template <typename V>
  static JK_INLINE V Widen(V sums) {
#if defined(__AVX512F__)
    if constexpr (sizeof(V) == 64) {
      return V(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
    } else
#endif
      return V(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
  }
};

// The instruction wants one factor unsigned, so the weights' signs move to the activations.
struct SignedProduct : UnsignedProduct<7> {
  template <typename V>
  static JK_INLINE V Add(V, V w, V x) {
#if defined(__AVX512F__)
    if constexpr (sizeof(V) == 64) {
      using Bytes = Like<int8_t, V>;
      return PairProducts(V(_mm512_abs_epi8(__m512i(w))), V(Bytes(w) < 0 ? -Bytes(x) : Bytes(x)));
    } else
#endif
      return PairProducts(V(_mm256_abs_epi8(__m256i(w))),
                          V(_mm256_sign_epi8(__m256i(x), __m256i(w))));
  }
};

#else

struct SignedProduct {
  static constexpr int kDepth = 8, kOffset = 0;

  static JK_INLINE Ints Add(Ints sums, Ints w, Ints x) {
#if defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sums, int8x16_t(w), int8x16_t(x));
#elif defined(__aarch64__)
    const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(w)), vget_low_s8(int8x16_t(x)));
    return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(int8x16_t(w), int8x16_t(x))));
#else
    using Shorts = Like<int16_t, Ints>;
    const auto even = [](Ints v) { return Shorts(Like<uint16_t, Ints>(v) << 8) >> 8; };
    // Two products fit int16, since no activation is -128.
    const Shorts pairs = even(w) * even(x) + (Shorts(w) >> 8) * (Shorts(x) >> 8);
#if defined(__SSE2__)
    return sums + Ints(_mm_madd_epi16(__m128i(pairs), _mm_set1_epi16(1)));
#else
    return sums + (Ints(pairs) >> 16) + (Ints(Uints(pairs) << 16) >> 16);
#endif
#endif
  }

  static JK_INLINE Ints Widen(Ints sums) { return sums; }
};

template <int kBits>
using UnsignedProduct = SignedProduct;

#endif

#if defined(__AVX512F__)
// Any unsigned weights; signed ones come with kOffset added. Not every AVX-512 processor has VNNI,
// so it is written as assembly, which needs no compiler flag, and chosen at run time.
struct VnniProduct {
  static constexpr int kDepth = 8, kOffset = 128;

  static bool Supported() { return __builtin_cpu_supports("avx512vnni"); }

  static JK_INLINE Ints Add(Ints sums, Ints w, Ints x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
    return sums;
  }

  static JK_INLINE Ints Widen(Ints sums) { return sums; }
};
#endif

}  // namespace jk::cpu
