// The place of the first NaN in each row, or else of the first maximum.
#pragma once

#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

// A value and its place as one integer. Ranks rise from NaN through +inf to -inf, then by place.
using Rank = uint64_t;
inline constexpr Rank kLastRank = ~Rank{0};

JK_INLINE Rank RankOf(float value, uint32_t place) {
  const uint32_t bits = BitCast<uint32_t>(value + 0.0f);  // -0 becomes 0
  const uint32_t order = value != value ? 0 : bits >> 31 ? bits : bits ^ 0x7fffffff;
  return Rank{order} << 32 | place;
}
JK_INLINE int32_t PlaceOf(Rank rank) { return static_cast<uint32_t>(rank); }
JK_INLINE float ValueOf(Rank rank) {
  const uint32_t order = rank >> 32;
  return BitCast<float>(order >> 31 ? order : order ^ 0x7fffffff);
}

// One block of a GPU merges the pieces of a row, with a thread for each.
inline constexpr int kArgmaxMaxPieces = 256;

struct ArgmaxArgs {
  AnyFloats x;
  int64_t rows, width;
  int32_t* ids;
  // A row may be cut into this many pieces. If more than one, `partials` has a rank for each.
  int64_t pieces;
  Rank* partials;
};

void Argmax(const Device& device, const ArgmaxArgs& args);

}  // namespace jk
