// The activations of common/activation.h, on a GPU. A is Activation or PlainSwiglu.
#pragma once

#include "common/activation.h"
#include "gpu/vector.h"

namespace jk::gpu {

JK_DEVICE float Sigmoid(float x) { return FastDivide(1.0f, 1.0f + FastExp2(x * -kLog2E)); }

template <typename A, int N>
JK_DEVICE Floats<N> Activate(const A& activation, const Floats<N>& gate, const Floats<N>& up) {
  Floats<N> y;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    y[i] = activation.Gate(gate[i]) * Sigmoid(activation.Logit(gate[i])) * activation.Up(up[i]);
  }
  return y;
}

// Replaces gate and up by their gradients.
template <typename A, int N>
JK_DEVICE void ActivateBackward(const A& activation, Floats<N>& gate, Floats<N>& up,
                                const Floats<N>& y_grad) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float s = Sigmoid(activation.Logit(gate[i]));
    const GateAndUp<float> grads = activation.Gradients(gate[i], up[i], s, y_grad[i]);
    gate[i] = grads.gate, up[i] = grads.up;
  }
}

}  // namespace jk::gpu
