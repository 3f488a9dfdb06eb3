// Transposes a square of kLanes vectors in registers.
#pragma once

#include "cpu/simd.h"

namespace jk::cpu {
namespace detail {

// In each span of lanes, alternates units of a and b from the lower or upper half of that span.
template <int kUnit, bool kUpper>
constexpr int ZipSource(int lane) {
  const int span = Max(4, 2 * kUnit), place = lane % span, unit = place / kUnit;
  return unit % 2 * kLanes + lane - place + kUpper * span / 2 + unit / 2 * kUnit + place % kUnit;
}

template <int kUnit, bool kUpper, int... kLane>
JK_INLINE Floats Zip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ZipSource<kUnit, kUpper>(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{ZipSource<kUnit, kUpper>(kLane)...});
#endif
}

template <int kUnit>
JK_INLINE void ZipRows(Floats (&rows)[kLanes]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & kUnit) continue;
    const Floats a = rows[i], b = rows[i + kUnit];
    rows[i] = Zip<kUnit, false>(a, b, kAll), rows[i + kUnit] = Zip<kUnit, true>(a, b, kAll);
  }
  if constexpr (2 * kUnit < kLanes) ZipRows<2 * kUnit>(rows);
}

}  // namespace detail

// Calls write(j, column j) for the square whose row i is read(i).
template <typename Read, typename Write>
JK_INLINE void Transpose(Read&& read, Write&& write) {
  Floats rows[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = read(i);
  detail::ZipRows<1>(rows);
  // The first two rounds leave the middle two of every four columns swapped.
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) write((i & ~3) | (i & 1) << 1 | (i >> 1 & 1), rows[i]);
}

}  // namespace jk::cpu
