#pragma once

#include "gpu/strip.h"
#include "ops/argmax/argmax.h"

namespace jk::gpu {

// The least rank that one thread has seen. It must see its columns in rising order.
struct Leader {
  // If nothing beats this in any thread, the row is all -inf, and place 0 is right.
  float value = -Infinity();
  uint32_t place = 0;

  JK_DEVICE void See(Strip& strip) {
    int found = -1;
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) {
      if (!(strip[i] <= value) && value == value) value = strip[i], found = i;
    }
    if (found >= 0) place = strip.Column(found);
  }
  JK_DEVICE Rank rank() const { return RankOf(value, place); }
};

}  // namespace jk::gpu
