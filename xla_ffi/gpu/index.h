// Index arithmetic for launches.
#pragma once

#include "common/divisor.h"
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

}  // namespace jk::gpu
