// For each row of logits: its target's log-probability, its log-sum-exp and its entropy; and the
// gradient of any weighted sum of those.
//
// With c the capped logits, r = 1 / temperature, d = r (c - max c) and e = exp(d), all of them
// follow from the sums of e, e d and e d^2. The order of those sums depends only on the width.
#pragma once

#include <cmath>

#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

// e is 0 long before d falls this low, and the bound keeps that 0 from meeting an infinity.
inline constexpr float kLowestExponent = -1e4f;

struct Moments {
  float max, total, first, second;  // max c, and the three sums
};

// In column j, the gradient of d is e (constant + slope d), plus `target` if j is the target.
struct RowGradient {
  float constant, slope, target;
};

struct LogprobsArgs {
  int64_t rows, width;
  const float* logits;
  const int32_t* targets;  // A negative one is ignored.
  const float* temperature;
  float softcap;  // 0 for none
  // Any of these may be null.
  float *logprob, *lse, *entropy;
  const float *logprob_grad, *lse_grad, *entropy_grad;
  float z_loss;  // The weight of -logprob is also that of z_loss lse^2.
  float* temperature_grad;
  void* logits_grad;
  DType grad_dtype;
  float* scratch;  // on a GPU, where no gradient is wanted

  JK_INLINE float Rate(int64_t row) const {
    return !temperature ? 1 : temperature[row] > 0 ? 1 / temperature[row] : NaN();
  }

  // Writes the row's results if `writes`. `capped` is the target's c, if it is in range.
  JK_INLINE RowGradient Finish(int64_t row, Moments m, float capped, bool writes) const {
    const auto given = [row](const float* values) { return values ? values[row] : 0.0f; };
    const bool ignored = targets[row] < 0;
    const float rate = Rate(row), log_total = logf(m.total), mean = m.first / m.total;
    const float poison = targets[row] < width ? 0 : NaN();
    const float d = ignored ? 0 : (capped - m.max) * rate + poison;
    const float own_lse = m.max * rate + log_total;
    const float to_target = ignored || !logprob_grad ? 0 : logprob_grad[row] + poison;
    const float to_lse = given(lse_grad) - 2 * z_loss * own_lse * to_target;
    const float slope = -given(entropy_grad) / m.total;
    const float constant = (to_lse - to_target) / m.total - slope * mean;
    if (writes) {
      if (logprob) logprob[row] = ignored ? 0 : d - log_total;
      if (lse) lse[row] = own_lse;
      if (entropy) entropy[row] = log_total - mean;
      const float by_log_rate =
          to_target * d + constant * m.first + slope * m.second + to_lse * m.max * rate;
      if (temperature_grad) temperature_grad[row] = -rate * by_log_rate;
    }
    return {constant, slope, to_target};
  }
};

// Neither size may be 0.
void Logprobs(const Device& device, const LogprobsArgs& args);

// The scratch has Moments for each so many logits of a row, two floats for each row, and one more.
inline constexpr int kHeadPartColumns = 256;

// The same for the logits x weight^T, in bfloat16, on a GPU. The gradient of a row of logits is its
// factor times that row of `logits_grad`. The entropy and the temperature have none.
struct HeadArgs {
  LogprobsArgs logprobs;
  int32_t inputs;
  AnyFloats x, weight;
  bool transposed;
  const float* guesses;  // for a gradient: roughly each row's logit for its target, or any other
  float* factors;
};
void HeadLogprobs(const Device& device, const HeadArgs& args);

}  // namespace jk
