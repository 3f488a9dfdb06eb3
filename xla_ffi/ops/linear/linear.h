// y = x weight^T + bias, for dense or quantised weights, and what a few tokens fuse with it.
#pragma once

#include "common/activation.h"
#include "common/block_formats.h"
#include "common/device.h"
#include "common/groups.h"

namespace jk {

// The CPU's scratch holds x in whole tiles, of at most this size, and starts at an aligned address.
inline constexpr int kCpuTileTokens = 12;
inline constexpr int kCpuInt8RunBytes = 48;  // for kRun values and their scales
inline constexpr int kScratchAlignment = 64;
// On a GPU, a dense weight's width is a multiple of these: for one token, and for several.
inline constexpr int kGpuMatvecColumns = 8, kGpuMatmulColumns = 64;
inline constexpr int kGpuMatmulTokens = 64;  // the most for the kernel of that second kind

// What a GPU's kernels always read is packed at the start, since each cache line costs a wait.
struct LinearArgs {
  int64_t tokens, rows, width;  // x is [tokens, width], the weight [rows, width], y [tokens, rows]
  AnyFloats x;
  AnyFloats dense;  // The weight is this, or if this is null, `quantized`.
  QuantizedMatrix quantized;
  AnyFloats bias;
  AnyFloats norm;        // If present, x stands for rms_norm(x, norm, eps, norm_offset).
  const void* residual;  // Like y, and added to it. Never with an activation.
  void* y;
  DType y_dtype;
  float bias_share;  // Below 1 where several devices' results will be added up.
  float eps, norm_offset;
  Activation activation;  // If present, y is [tokens, rows / 2]: this, of the two halves.
  bool int8;              // Whether x is rounded to int8, for integer products with `quantized`.
  bool transposed;        // Whether the weight is [width, rows].
  // Each sum takes its terms in the same order whatever the number of tokens, and the product is
  // rounded before it meets the residual.
  bool exact;
  // The rest is the CPU's. Token i is row order.Input(i) of x, and row order.Row(i) of y.
  RowOrder order;
  // For x in the form that the kernel reads.
  void* scratch;
  int64_t scratch_bytes;
  // Room for the norm, like x, and for the two halves, [tokens, rows] of y's type.
  void *normed, *halves;

  JK_INLINE int64_t Outputs() const { return rows >> bool(activation); }

  // The scratch, aligned. Throws unless it holds `count` of T.
  template <typename T>
  T* Scratch(int64_t count) const {
    Require(count * int64_t{sizeof(T)} + kScratchAlignment <= scratch_bytes,
            "the scratch is too small");
    const uintptr_t start = reinterpret_cast<uintptr_t>(scratch);
    return reinterpret_cast<T*>(CeilDiv(start, kScratchAlignment) * kScratchAlignment);
  }
};

// No size in args may be 0.
void Linear(const Device& device, const LinearArgs& args);

}  // namespace jk
