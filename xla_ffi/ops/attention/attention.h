// Dense attention. Its forward pass is Attend, with one page for each sequence.
#pragma once

#include "attention/args.h"

namespace jk {

// With P the probabilities and Z the scores:
//   v_grad = Pᵀ out_grad,  Z_grad = P (out_grad Vᵀ - Σ out_grad · out),
//   q_grad = scale Z_grad K,  k_grad = scale Z_grad ᵀQ,
// where a soft cap multiplies Z_grad by 1 - (Z / cap)².
struct AttentionBackwardArgs : AttentionArgs {
  const void* out_grad;
  void *q_grad, *k_grad, *v_grad;
};

// CPU only: on a GPU, Python lowers the backward pass to cuDNN or to blockwise XLA.
void AttentionBackward(const Device& device, const AttentionBackwardArgs& args);

}  // namespace jk
