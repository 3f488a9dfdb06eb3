// Index arithmetic for launches.
#pragma once

#include "gpu/vendor.h"

namespace jk::gpu {

// The blocks that cover `items`, as a grid's x dimension.
inline unsigned Blocks(int64_t items, int64_t per_block) {
  const int64_t blocks = CeilDiv(items, per_block);
  Require(blocks <= INT32_MAX, "too much work for one launch");
  return static_cast<unsigned>(blocks);
}

inline int NextPowerOfTwo(int n) {
  int power = 1;
  while (power < n) power *= 2;
  return power;
}

// Division of numbers below 2^31 by a launch constant, as a multiply and a shift.
struct Divisor {
  uint32_t value = 1, multiplier = 1, shift = 0;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(Max(divisor, 1u)) {
    while ((uint64_t{1} << shift) < value) ++shift;
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }
  JK_INLINE uint32_t Quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }
};

}  // namespace jk::gpu
