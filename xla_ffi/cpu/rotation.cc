#include "cpu/rotation.h"

namespace jk::cpu {
namespace {

// Lane i is lane index[i] of a and b joined.
JK_INLINE Floats Pick(Floats a, Floats b, Ints index) {
#if defined(__clang__)
  Floats picked;
  for (int i = 0; i < kLanes; ++i)
    picked[i] = index[i] < kLanes ? a[index[i]] : b[index[i] - kLanes];
  return picked;
#else
  return __builtin_shuffle(a, b, index);
#endif
}

struct Angles {
  Floats cos, sin;
};

template <typename Count>
JK_INLINE Angles ReadRow(const Rotation& rotation, int64_t position, int pair, Count count) {
  if (!InRange(position, rotation.table_rows)) return {Splat(NaN()), Splat(NaN())};
  const int64_t row = position * rotation.size;
  if (!rotation.alternating) {
    return {Load(rotation.table, row + pair, count),
            Load(rotation.table, row + rotation.size / 2 + pair, count)};
  }
  float both[2 * kLanes] = {};
  const float* from = static_cast<const float*>(rotation.table.data) + row + 2 * pair;
  std::memcpy(both, from, 2 * count * sizeof(float));
  const Floats a = Load(both), b = Load(both + kLanes);
  return {Pick(a, b, 2 * LaneIds()), Pick(a, b, 2 * LaneIds() + 1)};
}

template <typename Count>
JK_INLINE Angles ReadAngles(const Rotation& rotation, int64_t token, int pair, Count count) {
  Angles angles = ReadRow(rotation, rotation.Position(token), pair, count);
  for (int axis = 1; axis < rotation.axes; ++axis) {
    const Angles other = ReadRow(rotation, rotation.Position(token, axis), pair, count);
    const Ints taken = (rotation.PairsOf(axis, pair) & (1u << Uints(LaneIds()))) != 0;
    angles = {taken ? other.cos : angles.cos, taken ? other.sin : angles.sin};
  }
  return angles;
}

}  // namespace

Turn::Turn(const Rotation& rotation, int64_t token, int first) {
  const int half = rotation.size / 2;
  pairs_ = Min(kPairs, half - first);
  gap_ = rotation.pairing == Pairing::kAdjacent ? 1 : half;
  start_ = rotation.offset + (gap_ == 1 ? 2 * first : first);

  ForVectors(pairs_, [&](int i, auto count) JK_LAMBDA {
    Angles x, y;  // of each pair's first and second element
    if (rotation.pairing == Pairing::kDense) {
      const int64_t at = token * rotation.size + first + i;
      x = {Load(rotation.cos, at, count), Load(rotation.sin, at, count)};
      y = {Load(rotation.cos, at + half, count), Load(rotation.sin, at + half, count)};
    } else {
      x = y = ReadAngles(rotation, token, first + i, count);
    }
    const Floats into_x = rotation.transposed ? y.sin : -x.sin;
    const Floats into_y = rotation.transposed ? -x.sin : y.sin;
    const auto put = [&](float* to, Floats for_x, Floats for_y) JK_LAMBDA {
      if (gap_ == 1) {
        const Ints zipped = (LaneIds() >> 1) + (LaneIds() & 1) * kLanes;
        Store(to + 2 * i, Pick(for_x, for_y, zipped));
        Store(to + 2 * i + kLanes, Pick(for_x, for_y, zipped + kLanes / 2));
      } else {
        Store(to + i, for_x), Store(to + kPairs + i, for_y);
      }
    };
    put(own_, x.cos, y.cos);
    put(other_, into_x, into_y);
  });
}

Turn::Turn(const Turn& turn, AnyFloats weight, float offset)
    : pairs_(turn.pairs_), start_(turn.start_), gap_(turn.gap_) {
  const auto scale = [&](int i, Floats own, Floats partner) JK_LAMBDA {
    Store(own_ + i, Load(turn.own_ + i) * own), Store(other_ + i, Load(turn.other_ + i) * partner);
  };
  ForVectors(gap_ == 1 ? 2 * pairs_ : pairs_, [&](int i, auto count) JK_LAMBDA {
    const Floats x = Load(weight, start_ + i, count) + offset;
    if (gap_ == 1) return scale(i, x, Exchange<1>(x));
    const Floats y = Load(weight, start_ + gap_ + i, count) + offset;
    scale(i, x, y), scale(kPairs + i, y, x);
  });
}

bool EvenOddTurn::Assign(const Turn& turn, int head_dim) {
  pairs_ = turn.pairs_, adjacent_ = turn.gap_ == 1;
  if (2 * pairs_ != head_dim || (adjacent_ ? head_dim : pairs_) % kStep != 0) return false;
  const auto split = [](const float* from) JK_LAMBDA {
    const Floats a = Load(from), b = Load(from + kLanes);
    return Two{Pick(a, b, 2 * LaneIds()), Pick(a, b, 2 * LaneIds() + 1)};
  };
  for (int i = 0; i < head_dim / kStep; ++i) {
    const int at = adjacent_ ? i * kStep : i / 2 * kStep + i % 2 * Turn::kPairs;
    factors_[i] = {split(turn.own_ + at), split(turn.other_ + at)};
  }
  return true;
}

}  // namespace jk::cpu
