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

  // `turn`, with each element scaled by weight + offset first.
  Turn(const Turn& turn, AnyFloats weight, float offset);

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
  // Takes on `turn`, unless that is only part of a head or would end within a Two.
  bool Assign(const Turn& turn, int head_dim);

  // Calls store(i, rotated) for each Two of the head, reading load(i).
  template <typename Loader, typename Storer>
  JK_INLINE void Apply(Loader&& load, Storer&& store) const {
    const auto turned = [](const Factors& by, Two x, Two partner) JK_LAMBDA {
      return Two{x.a * by.own.a + partner.a * by.other.a, x.b * by.own.b + partner.b * by.other.b};
    };
    const int64_t pairs = pairs_;
    const Factors* factors = factors_;
    if (adjacent_) {
      for (int64_t i = 0; i < 2 * pairs; i += kStep) {
        const Two x = load(i);
        store(i, turned(*factors++, x, {x.b, x.a}));
      }
    } else {
      for (int64_t i = 0; i < pairs; i += kStep, factors += 2) {
        const Two x = load(i), y = load(pairs + i);
        store(i, turned(factors[0], x, y)), store(pairs + i, turned(factors[1], y, x));
      }
    }
  }

 private:
  static constexpr int kStep = 2 * kLanes;
  struct Factors {
    Two own, other;
  };
  int pairs_ = 0;
  bool adjacent_ = false;
  Factors factors_[2 * Turn::kPairs / kStep];  // in the order of use
};

}  // namespace jk::cpu
