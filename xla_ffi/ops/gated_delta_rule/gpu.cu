#include "ops/gated_delta_rule/gpu.h"

namespace jk {

void DeltaRule(const Device& device, const DeltaArgs& args) {
  const bool has_one_token = args.sequences.HasOneTokenEach();
  if (has_one_token || args.sequences.is_ragged) gpu::delta::Step(device, args);
  if (!has_one_token) gpu::delta::Scan(device, args);
}

}  // namespace jk
