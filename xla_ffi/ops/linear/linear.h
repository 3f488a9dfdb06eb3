// y = x weight^T + bias, for dense or quantised weights, and what a few tokens fuse with it.
#pragma once

#include "common/block_formats.h"
#include "common/device.h"

namespace jk {

struct LinearArgs {
  int64_t tokens, rows, width;  // x is [tokens, width], the weight [rows, width], y [tokens, rows]
  AnyFloats x;
  AnyFloats dense;  // The weight is this, or if this is null, `quantized`.
  QuantizedMatrix quantized;
  AnyFloats bias;
  float bias_share;  // Below 1 where several devices' results will be added up.
  AnyFloats norm;    // If present, x stands for rms_norm(x, norm, eps).
  float eps;
  bool gated;            // y is [tokens, rows / 2]: SwiGLU of the two halves.
  const void* residual;  // Like y, and added to it. Never with `gated`.
  void* y;
  DType y_dtype;
  // For x in the form that the kernel reads.
  void* scratch;
  int64_t scratch_bytes;
  // The CPU's room for the norm, like x, and for the two halves, [tokens, rows] of y's type.
  void *normed, *halves;

  JK_INLINE int64_t Outputs() const { return rows >> gated; }

  // The scratch, aligned to 64 bytes. Throws unless it holds `count` of T.
  template <typename T>
  T* Scratch(int64_t count) const {
    Require(count * int64_t{sizeof(T)} + 64 <= scratch_bytes, "the scratch is too small");
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(scratch) + 63) / 64 * 64);
  }
};

// No size in args may be 0.
void Linear(const Device& device, const LinearArgs& args);

}  // namespace jk
