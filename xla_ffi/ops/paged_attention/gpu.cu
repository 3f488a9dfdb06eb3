#include "ops/paged_attention/gpu.h"

namespace jk {

void Attend(const Device& device, const AttentionArgs& args) {
  gpu::TiledArgs tiled = gpu::ForTiles(args);
  if (args.starts) tiled.decode_queries = Max(Min(kDecodeRows / args.group, args.tokens), 1);
  if (gpu::IsWide(args.cache)) {
    if (!gpu::AttendWide(device, tiled)) return gpu::FinishRows(device, tiled, true);
  } else {
    if (args.sequences > 0) gpu::Decode(device, tiled);
    if (tiled.MayPrefill() && !gpu::PrefillOnHopper(device, tiled)) gpu::Prefill(device, tiled);
  }
  if (args.starts) gpu::FinishRows(device, tiled, false);
}

}  // namespace jk
