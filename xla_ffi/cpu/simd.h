// Float vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstring>
#include <utility>

#include "common/dtypes.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jk::cpu {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Uints = uint32_t __attribute__((vector_size(4 * kLanes)));

JK_INLINE Floats Splat(float x) { return x - Floats{}; }

namespace detail {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <typename V>
JK_INLINE V Read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof(V));
  return v;
}

template <typename V>
JK_INLINE void Write(void* to, V v) {
  std::memcpy(to, &v, sizeof(V));
}

template <int kMask, int... kLane>
JK_INLINE Floats Exchange(Floats v, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (kLane ^ kMask)...);
#else
  return __builtin_shuffle(v, Ints{(kLane ^ kMask)...});
#endif
}

template <int... kLane>
JK_INLINE Ints Iota(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

// The vector forms of minifloat::Encode and Decode.
template <int M, int kBias>
JK_INLINE Ints Encode(Ints magnitude) {
  constexpr int kAligner = (128 - kBias - M + 23) << 23, kDropped = 23 - M;
  const Ints subnormal = Ints(Floats(magnitude) + BitCast<float>(kAligner)) - kAligner;
  const Ints half = (1 << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
  const Ints normal = (magnitude - ((127 - kBias) << 23) + half) >> kDropped;
  return magnitude < (128 - kBias) << 23 ? subnormal : normal;
}

template <int M, int kBias>
JK_INLINE Ints Decode(Ints code) {
  const Floats subnormal =
      __builtin_convertvector(code, Floats) * BitCast<float>((128 - kBias - M) << 23);
  return code < 1 << M ? Ints(subnormal) : (code << (23 - M)) + ((127 - kBias) << 23);
}

}  // namespace detail

// 0, 1, ..., kLanes - 1.
JK_INLINE Ints LaneIds() { return detail::Iota(std::make_integer_sequence<int, kLanes>{}); }

// Lane i takes lane i ^ kMask.
template <int kMask>
JK_INLINE Floats Exchange(Floats v) {
  return detail::Exchange<kMask>(v, std::make_integer_sequence<int, kLanes>{});
}

// Unsigned integers of 16 or 8 bits, one to a lane, and back.
JK_INLINE Uints Widen16(const void* from) {
#if defined(__AVX512F__)
  return Uints(_mm512_maskz_cvtepu16_epi32(0xffff, detail::Read<__m256i>(from)));
#elif defined(__AVX2__)
  return Uints(_mm256_cvtepu16_epi32(detail::Read<__m128i>(from)));
#else
  return __builtin_convertvector(detail::Read<detail::Halves>(from), Uints);
#endif
}

JK_INLINE Uints Widen8(const void* from) {
#if defined(__AVX512F__)
  return Uints(_mm512_maskz_cvtepu8_epi32(0xffff, detail::Read<__m128i>(from)));
#elif defined(__AVX2__)
  return Uints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#else
  return __builtin_convertvector(detail::Read<detail::Bytes>(from), Uints);
#endif
}

JK_INLINE void Narrow16(void* to, Uints v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  detail::Write(to, _mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                                     _mm256_extracti128_si256(__m256i(v), 1)));
#else
  detail::Write(to, __builtin_convertvector(v, detail::Halves));
#endif
}

JK_INLINE void Narrow8(void* to, Uints v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m128i halves;
  Narrow16(&halves, v);
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
#else
  detail::Write(to, __builtin_convertvector(v, detail::Bytes));
#endif
}

JK_INLINE Floats Load(const float* from) { return detail::Read<Floats>(from); }
JK_INLINE void Store(float* to, Floats v) { detail::Write(to, v); }

// Bits whose high half is v as a bfloat16.
JK_INLINE Uints RoundHighHalf(Floats v) {
  const Uints bits = Uints(v);
  // All ones is a NaN, so or-ing the comparison in keeps rounding from carrying out of one.
  return (bits + 0x7fff + ((bits >> 16) & 1)) | Uints(v != v);
}

JK_INLINE Floats Load(const BFloat16* from) { return Floats(Widen16(from) << 16); }
JK_INLINE void Store(BFloat16* to, Floats v) { Narrow16(to, RoundHighHalf(v) >> 16); }

JK_INLINE Floats Load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, detail::Read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(detail::Read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(detail::Read<float16x4_t>(from));
#else
  const Uints bits = Widen16(from);
  const Ints code = Ints(bits & 0x7fff);
  const Ints magnitude = code >= 0x7c00 ? code << 13 | 0x7f800000 : detail::Decode<10, 15>(code);
  return Floats(Uints(magnitude) | (bits & 0x8000) << 16);
#endif
}

JK_INLINE void Store(Float16* to, Floats v) {
#if defined(__AVX512F__)
  detail::Write(to, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  detail::Write(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  detail::Write(to, vcvt_f16_f32(v));
#else
  const Ints magnitude = Ints(v) & 0x7fffffff;
  const Ints code = detail::Encode<10, 15>(magnitude < 0x47800000 ? magnitude : 0x47800000);
  Narrow16(to, Uints(code | ((v != v) & 0x7fff)) | (Uints(v) >> 31) << 15);
#endif
}

template <typename T, int = T::kBias>  // Fp8 or Fp8Fnuz
JK_INLINE Floats Load(const T* from) {
  const Uints bits = Widen8(from);
  const Ints code = Ints(bits & 0x7f);
  const Ints nan = std::is_same_v<T, Fp8> ? code == 0x7f : bits == 0x80;
  return Floats(Uints(detail::Decode<3, T::kBias>(code) | nan) | (bits >> 7) << 31);
}

template <typename T, int = T::kBias>
JK_INLINE void Store(T* to, Floats v) {
  const int32_t largest = BitCast<int32_t>(float{T::kMax});
  const Ints magnitude = Ints(v) & 0x7fffffff, sign = (Ints(v) >> 31) & 0x80;
  const Ints code = detail::Encode<3, T::kBias>(magnitude < largest ? magnitude : largest);
  if constexpr (std::is_same_v<T, Fp8>) {
    Narrow8(to, Uints(v != v ? 0x7f : code | sign));
  } else {
    Narrow8(to, Uints(v != v ? 0x80 : code | (sign & (code != 0))));
  }
}

// The count of a whole vector, known at compile time. A tail's count is an int.
struct Whole {
  constexpr operator int() const { return kLanes; }
};

template <typename T>
JK_INLINE Floats Load(const T* from, Whole) {
  return Load(from);
}

template <typename T>
JK_INLINE void Store(T* to, Floats v, Whole) {
  Store(to, v);
}

// The first `count` lanes; the others load as zero.
template <typename T>
__attribute__((noinline)) Floats Load(const T* from, int count) {
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return Load(padded);
}

template <typename T>
__attribute__((noinline)) void Store(T* to, Floats v, int count) {
  T padded[kLanes];
  Store(padded, v);
  std::memcpy(to, padded, count * sizeof(T));
}

template <typename Count>
JK_INLINE Floats Load(AnyFloats from, int64_t i, Count count) {
  if (from.dtype == DType::kFloat32) return Load(static_cast<const float*>(from.data) + i, count);
  if (from.dtype == DType::kFloat16) return Load(static_cast<const Float16*>(from.data) + i, count);
  return Load(static_cast<const BFloat16*>(from.data) + i, count);
}

// v as it would read back after being stored as T.
template <typename T>
JK_INLINE Floats RoundTo(Floats v) {
  T stored[kLanes];
  Store(stored, v);
  return Load(stored);
}

// Calls body(i, count) for each vector of [0, n): count is Whole, or an int for the tail.
template <typename Body>
JK_INLINE void ForVectors(int64_t n, Body&& body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, Whole{});
  if (i < n) body(i, static_cast<int>(n - i));
}

// Marks a lambda that ForVectors must inline for its loop to stay in registers.
#define JK_LAMBDA __attribute__((always_inline))

}  // namespace jk::cpu
