// The last step of a weight's gradient.
#pragma once

#include <cstdint>

#include "common/device.h"

namespace jk {

// total[j] = the sum over i of partials[i * stride + j], in a fixed order. Each back end defines
// it.
void SumPartials(const Device& device, const float* partials, int64_t rows, int64_t stride,
                 int64_t width, float* total);

}  // namespace jk
