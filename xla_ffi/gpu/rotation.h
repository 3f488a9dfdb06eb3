// Reads the angles of adjacent pairs from a table.
#pragma once

#include "common/rotation.h"
#include "gpu/vector.h"

namespace jk::gpu {

template <int N>
struct Angles {
  Floats<N> cos, sin;
};

// Pairs [pair, pair + N) of the row that starts at `row`.
template <int N>
JK_DEVICE Angles<N> ReadRow(const Rotation& rotation, int64_t row, int pair) {
  if (row < 0) return {Splat<N>(NaN()), Splat<N>(NaN())};
  if (!rotation.alternating) {
    return {Load<N>(rotation.table, row + pair),
            Load<N>(rotation.table, row + rotation.size / 2 + pair)};
  }
  const auto both = Load<2 * N>(static_cast<const float*>(rotation.table.data) + row + 2 * pair);
  Angles<N> angles;
#pragma unroll
  for (int i = 0; i < N; ++i) angles.cos[i] = both[2 * i], angles.sin[i] = both[2 * i + 1];
  return angles;
}

// The same for a token, where M-RoPE takes each pair from the row of its own axis.
template <int N>
JK_DEVICE Angles<N> ReadAngles(const Rotation& rotation, int64_t token, int pair) {
  Angles<N> angles;
#pragma unroll 1
  for (int axis = 0; axis < rotation.axes; ++axis) {
    const Angles<N> read = ReadRow<N>(rotation, rotation.RowStart(token, axis), pair);
    if (axis == 0) {
      angles = read;
      continue;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (rotation.AxisOf(pair + i) == axis)
        angles.cos[i] = read.cos[i], angles.sin[i] = read.sin[i];
    }
  }
  return angles;
}

// The explicit fused multiply-adds make every kernel that turns a pair give the same bits.
JK_DEVICE void TurnPair(float& x, float& y, float cos, float sin) {
  const float turned = fmaf(x, cos, -y * sin);
  y = fmaf(y, cos, x * sin), x = turned;
}

template <int N>
JK_DEVICE void TurnAdjacent(Floats<2 * N>& v, const Angles<N>& angles) {
#pragma unroll
  for (int i = 0; i < N; ++i) TurnPair(v[2 * i], v[2 * i + 1], angles.cos[i], angles.sin[i]);
}

}  // namespace jk::gpu
