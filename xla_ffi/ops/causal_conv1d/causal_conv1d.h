// y[t] = activation(bias + the sum over d of weight[taps - 1 - d] x[t - d]), for each channel.
#pragma once

#include "common/device.h"
#include "common/dtypes.h"
#include "common/sequences.h"

namespace jk {

inline constexpr int kMaxConvTaps = 8;
// On a GPU, so many tokens of a row share a partial sum of the weight's gradient: three that
// are taken singly, and then ten batches of loads.
inline constexpr int kConvGradientTokens = 3 + 10 * 12;

struct ConvShape {
  Sequences sequences;
  DType dtype;
  int32_t channels, taps;
  AnyFloats weight, bias;
  bool has_silu;
  const void* x;

  // The weight of the token that lies `distance` back.
  JK_INLINE float Weight(int64_t channel, int distance) const {
    return weight[channel * taps + taps - 1 - distance];
  }
};

struct ConvArgs : ConvShape {
  void* y;
  void* states;  // for a ragged batch: [pool, taps - 1, channels], the oldest input first
};

struct ConvBackwardArgs : ConvShape {
  const void* y_grad;
  void* x_grad;
  float *weight_grad, *bias_grad;  // The second may be null.
  float* partials;                 // on a GPU: rows of both gradients
  int64_t partial_rows;
};

void CausalConv(const Device& device, const ConvArgs& args);
void CausalConvBackward(const Device& device, const ConvBackwardArgs& args);

}  // namespace jk
