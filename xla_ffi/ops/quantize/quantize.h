// Rounds floats to Q8_0 or Q4_0 blocks, with ggml's float32 steps in ggml's order.
#pragma once

#include "common/block_formats.h"
#include "common/device.h"

namespace jk {

struct QuantizeArgs {
  AnyFloats values;
  int64_t blocks;
  bool four_bits;  // Q4_0, or else Q8_0
  uint8_t* codes;
  Float16* scales;  // NaN, with codes of 0, for a block that is not all finite
};

// `extreme` is the first value of the largest magnitude. Q4_0 gives it level -8.
JK_INLINE float BlockScale(float extreme, bool four_bits) {
  return four_bits ? extreme * -0.125f : __builtin_fabsf(extreme) / 127.0f;
}

JK_INLINE float InverseScale(float scale) {
  return __builtin_fabsf(scale) >= BitCast<float>(0x00800000u) ? 1.0f / scale : 0.0f;
}

// Adding this to a magnitude and truncating rounds halves up, and nothing else wrongly.
inline constexpr float kJustUnderHalf = 0.49999997f;

void Quantize(const Device& device, const QuantizeArgs& args);

}  // namespace jk
