// Where the cosines and sines of a rotary embedding come from.
#pragma once

#include "common/dtypes.h"

namespace jk {

class Call;

enum class Pairing {
  kHalves,    // (j, j + R/2), from a table
  kAdjacent,  // (2j, 2j + 1), from a table
  kDense,     // (j, j + R/2), with a cosine and a sine for every element of every token
};

struct Rotation {
  Pairing pairing = Pairing::kHalves;
  int size = 0, offset = 0;  // The rotated span of a head.
  bool transposed = false;   // For a table, this is the inverse rotation.

  AnyFloats table;  // Rows of `size`: cosines then sines, or the two alternating.
  bool alternating = false;
  int64_t table_rows = 0;
  const int32_t* positions = nullptr;  // [axes, tokens]
  int64_t tokens = 0;
  int axes = 1;  // 3 for M-RoPE: time, height and width
  bool axes_interleaved = false;
  int sections[3] = {};

  AnyFloats cos, sin;  // kDense: [tokens, size]

  // The axis whose position turns a pair. I is int or a vector of them.
  template <typename I>
  JK_INLINE I AxisOf(I pair) const {
    const I none{};
    if (axes_interleaved) {
      const I axis = pair % 3, limit = axis == 1 ? none + sections[1] : none + sections[2];
      return pair / 3 < limit ? axis : none;
    }
    return pair < sections[0] ? none : pair < sections[0] + sections[1] ? none + 1 : none + 2;
  }

  // Where a token's row of the table starts, or -1 if its position is out of range.
  JK_INLINE int64_t RowStart(int64_t token, int axis) const {
    const int64_t position = positions[axis * tokens + token];
    return InRange(position, table_rows) ? position * size : -1;
  }
};

// Reads the operands positions and table, or cos and sin, and the options that go with them.
// Without either there is no rotation.
Rotation ReadRotation(const Call& call, int64_t tokens, int64_t head_dim);

}  // namespace jk
