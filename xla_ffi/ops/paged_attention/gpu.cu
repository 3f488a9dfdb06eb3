#include "ops/paged_attention/gpu.h"

namespace jk {

void Attend(const Device& device, const AttentionArgs& args) {
  gpu::TiledArgs tiled = gpu::ForTiles(args);
  if (args.starts) tiled.decode_queries = Max(Min(kDecodeRows / args.group, args.tokens), 1);
  if (args.cache.head_dim > gpu::kMaxTiledHeadDim) return gpu::FinishRows(device, tiled, true);
  if (args.sequences > 0) gpu::Decode(device, tiled);
  if (!args.starts) return;
  const bool may_prefill = args.sequences > 0 && args.tokens > tiled.decode_queries;
  if (may_prefill && !gpu::PrefillOnHopper(device, tiled)) gpu::Prefill(device, tiled);
  gpu::FinishRows(device, tiled, false);
}

}  // namespace jk
