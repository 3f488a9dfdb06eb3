// Division of numbers below 2^31 by a launch constant, as a multiply and a shift.
#pragma once

#include "common/platform.h"

namespace jk {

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

}  // namespace jk
