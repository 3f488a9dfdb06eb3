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

template <typename T>
JK_INLINE void StoreTwo(T* to, Two v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    detail::Write(to, RoundHighHalf(v.a) >> 16 | (RoundHighHalf(v.b) & 0xffff0000));
  } else {
    Store(to, v.a), Store(to + kLanes, v.b);
  }
}

}  // namespace jk::cpu
