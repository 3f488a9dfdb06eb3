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

  // Which of the 16 pairs from `first` on are turned by height (axis 1) or width (2), as bits.
  JK_INLINE uint32_t PairsOf(int axis, int first) const {
    const auto below = [&](int pair) { return (1u << Min(Max(pair - first, 0), 16)) - 1; };
    if (axes_interleaved) {
      return (0x49249u << axis >> static_cast<uint32_t>(first) % 3) & below(3 * sections[axis]);
    }
    const int begin = sections[0] + (axis == 2 ? sections[1] : 0);
    return below(begin + sections[axis]) & ~below(begin);
  }

  JK_INLINE int32_t Position(int64_t token, int axis = 0) const {
    return positions[axis * tokens + token];
  }
};

// Reads the operands positions and table, or cos and sin, and the options that go with them.
// Without either there is no rotation.
Rotation ReadRotation(const Call& call, int64_t tokens, int64_t head_dim);

}  // namespace jk
