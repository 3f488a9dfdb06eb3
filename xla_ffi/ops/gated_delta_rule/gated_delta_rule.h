// The gated delta rule. A head's state S is [key_dim, value_dim], and for each token
//
//   S = exp(g) S;   error = v - Sᵀk;   S += beta k errorᵀ;   out = scale Sᵀq.
//
// The gradients mirror it. With dS the gradient of the state, and from the last token to the first,
//
//   dS += scale q out_gradᵀ;   pull = dSᵀk;   dS = exp(g) (dS - beta k pullᵀ).
//
// Then v's gradient is beta pull, and beta's is error · pull. That of g needs no state: from one
// token to the next it falls by q · dq + k · (dk through reading S - dk through writing it).
#pragma once

#include <math.h>

#include "common/device.h"
#include "common/dtypes.h"
#include "common/sequences.h"

namespace jk {

inline constexpr int kMaxDeltaKeyDim = 128;
inline constexpr float kDeltaNormEpsilon = 1e-6f;

// The backward pass keeps a state for each chunk. A GPU's chunk is halved for float32, and for
// warps of 64 lanes. Scratch has room for this many value columns at a time.
inline constexpr int kDeltaChunk = 64, kDeltaGpuColumns = 16, kDeltaCpuColumns = 64;
// What a CPU's thread needs for the backward pass, apart from the states.
inline constexpr int kDeltaCpuTaskBytes = 192 << 10;

struct Gates {
  float g, beta;
};

struct DeltaArgs {
  Sequences sequences;
  DType dtype;
  int32_t key_heads, value_heads, key_dim, value_dim;
  float scale;
  bool normalizes;
  const void *q, *k, *v;
  int64_t key_stride, value_stride;  // from token to token
  AnyFloats g, beta;
  // If these are present, `beta` has [b | a] for each token, and the gates are sigmoid(b) and
  // -exp(log_rate) softplus(a + rate_bias).
  AnyFloats log_rates, rate_biases;
  // Either may be null. They are [states, value_heads, key_dim, value_dim], and may be the same.
  const float* initial;
  float* final;
  void* out;
  // A GPU's scratch, for sequences of several tokens.
  void* matrices;
  uint64_t matrix_bytes;

  JK_INLINE int Group() const { return value_heads / key_heads; }
  JK_INLINE int64_t KeyAt(int64_t token, int key_head) const {
    return token * key_stride + int64_t{key_head} * key_dim;
  }
  JK_INLINE int64_t ValueAt(int64_t token, int head) const {
    return token * value_stride + int64_t{head} * value_dim;
  }
  JK_INLINE int64_t OutAt(int64_t token, int head) const {
    return (token * value_heads + head) * value_dim;
  }
  JK_INLINE int64_t StateAt(const Span& span, int head) const {
    return (int64_t{span.state} * value_heads + head) * key_dim * value_dim;
  }

  JK_INLINE Gates GatesAt(int64_t token, int head) const {
    if (!log_rates) return {g[token * value_heads + head], beta[token * value_heads + head]};
    const int64_t at = 2 * token * value_heads + head;
    const float a = beta[at + value_heads] + rate_biases[head];
    return {-expf(log_rates[head]) * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))),
            1 / (1 + expf(-beta[at]))};
  }
};

// For a dense batch.
struct DeltaBackwardArgs : DeltaArgs {
  const void* out_grad;
  const float* final_grad;  // may be null
  void *q_grad, *k_grad, *v_grad;
  float *g_grad, *beta_grad;
  float* initial_grad;  // may be null
  void* scratch;
  int64_t scratch_bytes;
};

void DeltaRule(const Device& device, const DeltaArgs& args);
void DeltaRuleBackward(const Device& device, const DeltaBackwardArgs& args);

}  // namespace jk
