// What the blocks of a GPU that share a wide row pass on to each other, in the scratch.
#pragma once

#include "ops/sample/selection.h"

namespace jk::selection {

inline constexpr int kMaxPieces = 256;

struct alignas(8) Listed {
  float logit;
  uint32_t place;
};

// The list takes up the rest of the row's scratch.
struct Workspace {
  unsigned long long counts[kBins], masses[kBins], min_p_mass;
  Rank firsts[kMaxPieces];
  float bottoms[kMaxPieces];
  Rule rule;
  uint32_t listed;  // Beyond the capacity, the list is of no use and the draw reads the row.

  JK_INLINE Listed* list() { return reinterpret_cast<Listed*>(this + 1); }
};

}  // namespace jk::selection
