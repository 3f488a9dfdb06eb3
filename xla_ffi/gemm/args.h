// Matrix products in which each group of rows has its own matrix. `linear` has one group.
#pragma once

#include "common/activation.h"
#include "common/block_formats.h"
#include "common/device.h"
#include "common/groups.h"

namespace jk {

// The most rows of a group that a GPU's kernel for few tokens takes at once.
inline constexpr int kGpuFewTokens = 32;

// rms_norm(x, weight, eps, offset), if there is a weight.
struct InputNorm {
  AnyFloats weight;
  float eps, offset;
};

// y[row] = weight[group] x[row / copies] + bias[group].
struct ProductArgs {
  Groups groups;
  RowOrder order;
  int32_t inputs, outputs;  // of a group's matrix
  AnyFloats x;
  AnyFloats dense;  // The weight is this, or if this is null, `quantized`.
  QuantizedMatrix quantized;
  bool transposed;  // Whether a group's matrix is [inputs, outputs].
  bool int8;        // Whether the CPU rounds x to int8.
  bool exact;       // as for `linear`
  AnyFloats bias;
  float bias_share;
  const float* fill;  // If present, the value of y in the rows of no group.
  DType dtype;        // of y and `hidden`
  void* y;            // With an activation, a GPU can do without it.
  // With an activation, y is packings of a gate and another half, each `half` wide.
  Activation activation;
  int32_t half;
  void* hidden;
  // On a GPU only. The norm is for a quantised weight and at most kGpuFewTokens rows.
  InputNorm norm;
  const void* residual;
  // On the CPU only, as for `linear`.
  void* scratch;
  int64_t scratch_bytes;
};
void Product(const Device& device, const ProductArgs& args);

struct OuterFactor {
  AnyFloats values;
  int32_t width;
  RowOrder order;
};

// y[group] = the sum, over its rows in order, of the outer products of `a` and `b`.
struct OuterProductArgs {
  Groups groups;
  OuterFactor a, b;
  DType dtype;
  void* y;
};
void OuterProduct(const Device& device, const OuterProductArgs& args);

}  // namespace jk
