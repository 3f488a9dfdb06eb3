#include "ops/paged_attention/gpu.h"

namespace jk {

void Attend(const Device& device, const AttentionArgs& args) {
  gpu::TiledArgs tiled = gpu::ForTiles(args);
  const bool is_wide = gpu::IsWide(args.cache);
  Require(!is_wide || !(args.exact || args.plan), "the heads are too large for exact attention");
  Require(!args.exact || args.plan || args.starts, "exact decode needs a plan");
  if (args.starts && !args.plan) {
    tiled.decode_queries = args.exact ? 0 : Max(Min(kDecodeRows / args.group, args.tokens), 1);
  }
  if (is_wide) {
    if (!gpu::AttendWide(device, tiled)) return gpu::FinishRows(device, tiled, true);
  } else {
    if (args.sequences > 0 && tiled.decode_queries > 0)
      (args.plan ? gpu::DecodeByPieces : gpu::Decode)(device, tiled);
    if (tiled.MayPrefill() && !gpu::PrefillOnHopper(device, tiled)) gpu::Prefill(device, tiled);
  }
  if (args.starts) gpu::FinishRows(device, tiled, false);
}

}  // namespace jk
