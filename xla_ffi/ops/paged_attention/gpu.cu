#include "ops/paged_attention/gpu.h"

namespace jk {

void Attend(const Device& device, const AttentionArgs& args) {
  const gpu::TiledArgs tiled = gpu::ForTiles(args);
  if (args.cache.head_dim > gpu::kMaxTiledHeadDim) return gpu::FinishRows(device, tiled, true);
  if (args.sequences > 0) gpu::Decode(device, tiled);
  if (!args.starts) return;
  if (args.sequences > 0 && !gpu::PrefillOnHopper(device, tiled)) {
    gpu::Prefill(device, tiled);
  }
  gpu::FinishRows(device, tiled, false);
}

}  // namespace jk
