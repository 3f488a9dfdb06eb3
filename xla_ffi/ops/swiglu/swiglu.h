// y = activation(gate, up), for swiglu and geglu, and its backward pass.
#pragma once

#include "common/activation.h"
#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

// gate, up and their gradients are rows `stride` apart, so they may be halves of a packed array.
struct SwigluArgs {
  DType dtype;
  int64_t rows, width, stride;
  const void* gate;
  const void* up;
  void* y;  // The forward pass has this; the backward pass has the other three.
  const void* y_grad;
  void* gate_grad;
  void* up_grad;
};

void Swiglu(const Device& device, const Activation& activation, const SwigluArgs& args);

}  // namespace jk
