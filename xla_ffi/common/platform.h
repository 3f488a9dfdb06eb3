// What code shared by hosts and GPUs needs from its compiler.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#if defined(__CUDACC__) || defined(__HIP__)
#define JK_INLINE \
  __attribute__((host)) __attribute__((device)) __attribute__((always_inline)) inline
#else
#define JK_INLINE __attribute__((always_inline)) inline
#endif

namespace jk {

// Host code only. The handler turns the exception into an XLA error.
inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <typename To, typename From>
JK_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename A, typename B>
JK_INLINE constexpr A CeilDiv(A a, B b) {
  return (a + b - 1) / b;
}

template <typename T>
JK_INLINE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JK_INLINE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

// 0 <= index < count, in one comparison.
JK_INLINE constexpr bool InRange(int64_t index, int64_t count) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(count);
}

inline constexpr float kLog2E = 1.44269504f;

JK_INLINE float NaN() { return BitCast<float>(0x7fc00000u); }
JK_INLINE float Infinity() { return BitCast<float>(0x7f800000u); }

}  // namespace jk
