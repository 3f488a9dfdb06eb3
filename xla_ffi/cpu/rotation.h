// A token's rotation, spread out so that any number of heads can use it.
#pragma once

#include "common/rotation.h"
#include "cpu/two.h"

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
  friend class EvenOddTurn;
  int pairs_, start_, gap_;  // gap_ is the distance between partners.
  alignas(64) float own_[2 * kPairs], other_[2 * kPairs];
};

// A Turn of whole bfloat16 heads, with its factors in the order of LoadTwo.
class EvenOddTurn {
 public:
  static bool Fits(const Turn& turn, int head_dim) {
    return 2 * turn.pairs_ == head_dim && turn.pairs_ % (turn.gap_ == 1 ? kLanes : 2 * kLanes) == 0;
  }

  explicit EvenOddTurn(const Turn& turn);

  // Calls store(i, rotated) for each Two of the head, reading load(i).
  template <typename Loader, typename Storer>
  JK_INLINE void Apply(Loader&& load, Storer&& store) const {
    const auto turned = [&](unsigned i, Two x, Two partner) JK_LAMBDA {
      const Two &own = own_[i / kStep], &other = other_[i / kStep];
      return Two{x.a * own.a + partner.a * other.a, x.b * own.b + partner.b * other.b};
    };
    const unsigned pairs = pairs_;
    if (adjacent_) {
      for (unsigned i = 0; i < 2 * pairs; i += kStep) {
        const Two x = load(i);
        store(i, turned(i, x, {x.b, x.a}));
      }
    } else {
      for (unsigned i = 0; i < pairs; i += kStep) {
        const Two x = load(i), y = load(pairs + i);
        store(i, turned(i, x, y)), store(pairs + i, turned(pairs + i, y, x));
      }
    }
  }

 private:
  static constexpr unsigned kStep = 2 * kLanes;
  int pairs_;
  bool adjacent_;
  Two own_[Turn::kPairs / kLanes], other_[Turn::kPairs / kLanes];
};

}  // namespace jk::cpu
