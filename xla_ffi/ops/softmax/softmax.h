// y = softmax(scale x) over each row's visible columns, and its backward pass.
//
// With z = sign(scale) x, m = max z and e = exp(|scale| (z - m)): y = e / sum(e), and
// x_grad = scale y (y_grad - sum(e y_grad) / sum(e)). Subtracting before scaling keeps the largest
// exponent at exactly 0, however large x is and whatever the compiler fuses.
#pragma once

#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

// A wide row is cut into pieces of this many columns, which are measured first and then written.
inline constexpr int kSoftmaxPiece = 4096;

// Of a row or a piece: m, sum(e) and sum(e y_grad).
struct SoftmaxSums {
  float max, total, dot;

  // What to subtract from z. Where all of z is -inf, so is the difference, and e is 0.
  JK_INLINE float origin() const { return max == -Infinity() ? 0 : max; }
};

struct SoftmaxArgs {
  DType dtype;
  int64_t rows, width;
  float scale, sign, rate;  // rate is |scale|, kept positive
  const void* x;
  const void* y_grad;      // null in the forward pass
  const int32_t* visible;  // null if all columns are
  void* out;               // y or x_grad
  SoftmaxSums* partials;   // [rows, pieces], where there are several pieces

  JK_INLINE int64_t pieces() const { return CeilDiv(width, kSoftmaxPiece); }
  JK_INLINE int64_t Visible(int64_t row) const {
    return visible ? Max<int64_t>(Min<int64_t>(visible[row], width), 0) : width;
  }
};

void Softmax(const Device& device, const SoftmaxArgs& args);

}  // namespace jk
