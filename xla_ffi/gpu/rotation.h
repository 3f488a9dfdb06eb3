// Reads the angles of adjacent pairs from a table.
#pragma once

#include "common/rotation.h"
#include "gpu/vector.h"

namespace jk::gpu {

template <int N>
struct Angles {
  Floats<N> cos, sin;
};

// Pairs [pair, pair + N) of one row of the table, read but not yet converted.
template <int N>
class FetchedRow {
  Fetched<N> first_, second_;
  bool valid_ = false;

 public:
  JK_DEVICE void Read(const Rotation& rotation, int32_t position, int pair) {
    valid_ = InRange(position, rotation.table_rows);
    const int64_t row = int64_t{valid_ ? position : 0} * rotation.size;
    const int64_t at = row + (rotation.alternating ? 2 * pair : pair);
    first_.Read(rotation.table, at);
    second_.Read(rotation.table, at + (rotation.alternating ? N : rotation.size / 2));
  }

  JK_DEVICE Angles<N> Convert(const Rotation& rotation) const {
    if (!valid_) return {Splat<N>(NaN()), Splat<N>(NaN())};
    const Floats<N> a = first_.Convert(rotation.table.dtype);
    const Floats<N> b = second_.Convert(rotation.table.dtype);
    if (!rotation.alternating) return {a, b};
    Angles<N> angles;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i)
      (i % 2 ? angles.sin : angles.cos)[i / 2] = (i < N ? a : b)[i % N];
    return angles;
  }
};

template <int N>
JK_DEVICE Angles<N> ReadRow(const Rotation& rotation, int32_t position, int pair) {
  FetchedRow<N> row;
  row.Read(rotation, position, pair);
  return row.Convert(rotation);
}

struct Positions {
  int32_t time = 0, height = 0, width = 0;  // Only M-RoPE has the last two.
};

JK_DEVICE Positions ReadPositions(const Rotation& rotation, int64_t token) {
  Positions positions;
  if (rotation.positions) positions.time = rotation.Position(token);
  if (rotation.axes > 1) {
    positions.height = rotation.Position(token, 1), positions.width = rotation.Position(token, 2);
  }
  return positions;
}

// For M-RoPE: replaces the angles of those pairs that height or width turns.
template <int N>
JK_DEVICE void TakeOtherAxes(const Rotation& rotation, Positions positions, int pair,
                             Angles<N>& angles) {
  constexpr int kStep = Min(N, 4);  // Reading more at once would cost every kernel registers.
#pragma unroll
  for (int at = 0; at < N; at += kStep) {
#pragma unroll 1
    for (int axis = 1; axis < 3; ++axis) {
      const auto other =
          ReadRow<kStep>(rotation, axis == 1 ? positions.height : positions.width, pair + at);
      const uint32_t taken = rotation.PairsOf(axis, pair + at);
#pragma unroll
      for (int i = 0; i < kStep; ++i) {
        if (taken >> i & 1) angles.cos[at + i] = other.cos[i], angles.sin[at + i] = other.sin[i];
      }
    }
  }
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
