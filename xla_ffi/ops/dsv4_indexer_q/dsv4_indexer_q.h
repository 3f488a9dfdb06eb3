// DeepSeek-V4's indexer query: rotation, Hadamard transform, and FP8 with one scale a head.
#pragma once

#include "common/device.h"
#include "common/rotation.h"

namespace jk {

struct IndexerArgs {
  static constexpr int kWidth = 128;
  static constexpr float kUnitary = 0.08838834764831845f;  // 128^-1/2

  DType dtype;
  int64_t tokens, heads;
  const void* q;
  AnyFloats weights;
  Rotation rotation;
  float weight_scale;
  Fp8* q_fp8;
  float* weights_out;

  // Given the largest magnitude of the transform, before kUnitary. NaN gives NaN.
  static JK_INLINE float Scale(float amax) { return Max(amax * kUnitary, 1e-4f) * (1 / Fp8::kMax); }
};

void Dsv4IndexerQ(const Device& device, const IndexerArgs& args);

}  // namespace jk
