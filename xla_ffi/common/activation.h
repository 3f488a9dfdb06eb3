// The gated activations, for every kernel that applies one. With g = min(gate, limit):
//
//   y = g sigmoid(g (alpha + cubic g^2)) (clip(up, -limit, limit) + up_offset)
//
// SwiGLU has no cubic term. With one, g sigmoid(...) is the tanh form of GELU.
//
// V is a float or a CPU vector. The caller computes the sigmoid, as is fastest on its back end.
#pragma once

#include "common/platform.h"

namespace jk {

class Call;

template <typename V>
struct GateAndUp {
  V gate, up;
};

struct Activation {
  enum class Kind { kNone, kPlainSwiglu, kGeneral };
  Kind kind = Kind::kNone;
  float alpha, cubic, limit, up_offset;

  JK_INLINE explicit operator bool() const { return kind != Kind::kNone; }

  // Both keep NaN.
  template <typename V>
  JK_INLINE V Gate(V gate) const {
    return gate > limit ? limit - V{} : gate;
  }
  template <typename V>
  JK_INLINE V Up(V up) const {
    return (up < -limit ? -limit - V{} : Gate(up)) + up_offset;
  }

  // What the sigmoid is of.
  template <typename V>
  JK_INLINE V Logit(V gate) const {
    const V g = Gate(gate);
    return g * (alpha + cubic * Square(g));
  }

  // s is the sigmoid. A value exactly at the limit still has a gradient.
  template <typename V>
  JK_INLINE GateAndUp<V> Gradients(V gate, V up, V s, V y_grad) const {
    const V g = Gate(gate), scaled = y_grad * s, up_grad = scaled * g;
    const V gate_grad = Up(up) * (scaled + up_grad * (1.0f - s) * (alpha + 3 * cubic * Square(g)));
    return {gate > limit ? V{} : gate_grad, up > limit ? V{} : up < -limit ? V{} : up_grad};
  }

 private:
  // The sigmoid is 0 or 1 long before this bound, which keeps 0 from meeting an infinity.
  template <typename V>
  static JK_INLINE V Square(V g) {
    return g * g < 1e4f ? g * g : 1e4f - V{};
  }
};

// The same functions for silu(gate) * up, which is common enough to be spared the options' cost.
struct PlainSwiglu {
  template <typename V>
  JK_INLINE V Gate(V gate) const {
    return gate;
  }
  template <typename V>
  JK_INLINE V Up(V up) const {
    return up;
  }
  template <typename V>
  JK_INLINE V Logit(V gate) const {
    return gate;
  }
  template <typename V>
  JK_INLINE GateAndUp<V> Gradients(V gate, V up, V s, V y_grad) const {
    const V scaled = y_grad * s;
    return {scaled * up * (1.0f + gate * (1.0f - s)), scaled * gate};
  }
};

// On the host, calls visit with whichever of the two types suits.
template <typename Visitor>
void VisitActivation(const Activation& activation, Visitor visit) {
  activation.kind == Activation::Kind::kPlainSwiglu ? visit(PlainSwiglu{}) : visit(activation);
}

// From the option `activation`, which is (alpha, cubic, limit, up_offset).
Activation ReadActivation(const Call& call);

}  // namespace jk
