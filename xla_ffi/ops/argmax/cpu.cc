#include "ops/argmax/cpu.h"

#include <algorithm>

#include "cpu/math.h"
#include "cpu/threads.h"

namespace jk {
namespace cpu {
namespace {

constexpr int64_t kStretch = 256;

// Finds the winning stretch by its maximum alone, then the place in it.
template <typename T>
Rank FirstRankOf(const T* x, int64_t begin, int64_t end) {
  float best = -Infinity();
  int64_t winner = begin;
  for (int64_t from = begin; from < end; from += kStretch) {
    Floats largest = Splat(-Infinity()), other = largest;  // two chains, to hide latency
    Ints nan{};
    ForVectors(Min(kStretch, end - from), [&](int64_t i, auto count) JK_LAMBDA {
      const Floats v = Padded(Load(x + from + i, count), count, -Infinity());
      other = std::exchange(largest, Larger(v, other));
      nan |= v != v;
    });
    if (AnyLane(nan)) {
      best = NaN(), winner = from;
      break;
    }
    if (const float top = Largest(Larger(largest, other)); top > best) best = top, winner = from;
  }
  for (; winner + kLanes < end; winner += kLanes) {
    const Floats v = Load(x + winner);
    if (AnyLane((v == best) | (v != v))) break;
  }
  Rank first = kLastRank;
  for (int64_t i = winner; i < Min(winner + kLanes, end); ++i) {
    first = Min(first, RankOf(ToFloat(x[i]), i));
  }
  return first;
}

}  // namespace

Rank FirstRank(AnyFloats x, int64_t start, int64_t begin, int64_t end) {
  Rank first;
  VisitFloat(x.dtype, [&](auto type) {
    first = FirstRankOf(static_cast<const decltype(type)*>(x.data) + start, begin, end);
  });
  return first;
}

}  // namespace cpu

void Argmax(const Device& device, const ArgmaxArgs& args) {
  const int64_t pieces = args.pieces, span = CeilDiv(args.width, pieces);
  cpu::ParallelFor(device, args.rows * pieces, span / 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t from = i % pieces * span;
      const Rank first =
          cpu::FirstRank(args.x, i / pieces * args.width, from, Min(from + span, args.width));
      if (pieces == 1) {
        args.ids[i] = PlaceOf(first);
      } else {
        args.partials[i] = first;
      }
    }
  });
  for (int64_t row = 0; pieces > 1 && row < args.rows; ++row) {
    const Rank* partials = args.partials + row * pieces;
    args.ids[row] = PlaceOf(*std::min_element(partials, partials + pieces));
  }
}

}  // namespace jk
