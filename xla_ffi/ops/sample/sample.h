// Draws a token from each row of logits. selection.h has the method.
#pragma once

#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

struct SampleArgs {
  AnyFloats logits;
  int64_t rows, width;
  // One for each row. An option that is off is null.
  const uint32_t* bits;
  const int32_t* top_k;
  const float *temperature, *top_p, *min_p;
  int32_t* ids;
  // On a GPU, what the blocks that share a wide row pass on: `scratch_bytes` for each row.
  void* scratch;
  int64_t scratch_bytes;
};

void Sample(const Device& device, const SampleArgs& args);

}  // namespace jk
