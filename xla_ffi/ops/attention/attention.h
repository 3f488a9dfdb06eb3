// Dense attention, forward and backward.
#pragma once

#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

// Bytes, of which nonzero is visible: [planes, heads, queries, keys], row-major. Each of the last
// three axes has either its whole length, or one element that stands for all.
struct AttentionMask {
  // Neighbouring batch axes that the mask has too. Between two runs are axes that it lacks.
  struct Run {
    int stride = 1, size = 1;  // the stride counts flattened batch indices
  };
  static constexpr int kMaxRuns = 4;

  const uint8_t* data = nullptr;  // null if absent
  int planes = 1, heads = 1, queries = 1, keys = 1;
  Run runs[kMaxRuns];  // outermost first

  JK_INLINE int Plane(int batch) const {
    int plane = 0;
    for (const Run& run : runs) {
      if (run.size > 1) plane = plane * run.size + batch / run.stride % run.size;
    }
    return plane;
  }

  // One query's `keys` bytes.
  JK_INLINE const uint8_t* Row(int plane, int head, int query) const {
    const int64_t matrix = int64_t{plane} * heads + (heads > 1 ? head : 0);
    return data + (matrix * queries + (queries > 1 ? query : 0)) * keys;
  }
};

struct DenseAttentionArgs {
  // Of batches · queries · heads, of batches · keys · kv_heads, and of a head's size.
  static constexpr int kMaxRows = INT32_MAX - (1 << 16), kMaxDim = 1 << 24;
  // Of queries and of keys, so that a position plus an edge of the band fits in an int.
  static constexpr int kMaxLength = 1 << 29;

  DType dtype;
  int batches, queries, keys, heads, kv_heads, group, head_dim, value_dim;  // none is 0
  const void *q, *k, *v;  // [batches, T, heads, dim]
  void* out;
  float* lse;  // [batches, queries, heads]: natural log, without the sink, -inf if no key is seen
  float scale, softcap;  // the scale may be 0 or negative; a softcap of 0 is none

  // Query i sees key j only if all three of these allow it.
  int lowest, highest;  // lowest <= j - i <= highest; both are within [-queries, keys]
  const int32_t *query_segments, *key_segments;  // [batches, T], both or neither; must be equal
  AttentionMask mask;

  AnyFloats sinks;  // [heads]
  void* scratch;
  int64_t scratch_bytes;
};

// With Z the scores, P = exp(Z - lse), and G = out_grad · sigmoid(lse - sink):
//   v_grad = Pᵀ G,  Z_grad = P (G Vᵀ - Σ G · out + lse_grad),
//   q_grad = scale Z_grad K,  k_grad = scale Z_gradᵀ Q,
// where a soft cap multiplies Z_grad by 1 - (Z / cap)². A row that sees no key adds nothing, even
// if its cotangents are NaN, as they are when two such rows are merged.
struct AttentionBackwardArgs : DenseAttentionArgs {
  const void* out_grad;
  const float* lse_grad;  // may be null
  void *q_grad, *k_grad, *v_grad;
};

void Attention(const Device& device, const DenseAttentionArgs& args);
void AttentionBackward(const Device& device, const AttentionBackwardArgs& args);

}  // namespace jk
