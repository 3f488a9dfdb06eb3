// A token's rotation, spread out so that any number of heads can use it.
#pragma once

#include "common/rotation.h"
#include "cpu/simd.h"

namespace jk::cpu {

// Up to kPairs pairs of a token. Each element becomes itself * own + its partner * other.
class Turn {
 public:
  static constexpr int kPairs = 256;

  // The pairs from `first` on.
  Turn(const Rotation& rotation, int64_t token, int first);

  // Scales each element by weight + offset before it is turned.
  void Weight(AnyFloats weight, float offset);

  // Calls store(i, rotated, count) for the vectors of these pairs, reading load(i, count), where i
  // is a place in the head.
  template <typename Loader, typename Storer>
  JK_INLINE void Apply(Loader&& load, Storer&& store) const {
    const int start = start_, gap = gap_;
    if (gap == 1) {
      ForVectors(2 * pairs_, [&](int i, auto count) JK_LAMBDA {
        const Floats x = load(start + i, count);
        store(start + i, x * Load(own_ + i) + Exchange<1>(x) * Load(other_ + i), count);
      });
    } else {
      ForVectors(pairs_, [&](int i, auto count) JK_LAMBDA {
        const Floats x = load(start + i, count), y = load(start + gap + i, count);
        store(start + i, x * Load(own_ + i) + y * Load(other_ + i), count);
        store(start + gap + i, y * Load(own_ + kPairs + i) + x * Load(other_ + kPairs + i), count);
      });
    }
  }

 private:
  int pairs_, start_, gap_;  // gap_ is the distance between partners.
  alignas(64) float own_[2 * kPairs], other_[2 * kPairs];
};

}  // namespace jk::cpu
