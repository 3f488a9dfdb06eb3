#pragma once

#include "ops/argmax/argmax.h"

namespace jk::cpu {

// The least rank among the places [begin, end) of the row that starts at x[start].
Rank FirstRank(AnyFloats x, int64_t start, int64_t begin, int64_t end);

}  // namespace jk::cpu
