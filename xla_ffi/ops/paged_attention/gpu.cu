#include <cstdlib>
#include <string_view>

#include "attention/gpu.h"
#include "gpu/async_copy.h"

namespace jk {

gpu::TiledArgs gpu::ForTiles(const AttentionArgs& args) {
  const PagedCache& cache = args.cache;
  const int run = gpu::kChunkBytes / SizeOf(cache.dtype);
  gpu::TiledArgs tiled{args, gpu::Divisor(cache.page_size), gpu::Divisor(args.group)};
  tiled.adjusts_scores = args.softcap > 0 || args.slopes || args.segments;
  tiled.whole_query_chunks =
      gpu::Aligned(args.q, args.out) && cache.head_dim * SizeOf(args.dtype) % gpu::kChunkBytes == 0;
  tiled.whole_key_chunks = gpu::Aligned(cache.k.data, cache.v.data) && cache.head_dim % run == 0;
  tiled.whole_value_chunks = tiled.whole_key_chunks && cache.v.contiguous();
  tiled.transposed_values =
      tiled.whole_key_chunks && !cache.v.contiguous() && cache.page_size % run == 0;
  tiled.value_run_shift = tiled.transposed_values ? __builtin_ctz(cache.page_size / run) : 0;
  return tiled;
}

namespace {

// So that the portable kernel can be tested and timed on Hopper too.
bool PortableOnly() {
  const char* choice = std::getenv("JAXKERNELS_GPU_ISA");
  return choice && std::string_view(choice) == "portable";
}

}  // namespace

void Attend(const Device& device, const AttentionArgs& args) {
  const gpu::TiledArgs tiled = gpu::ForTiles(args);
  if (args.cache.head_dim > gpu::kMaxTiledHeadDim) return gpu::FinishRows(device, tiled, true);
  if (args.lengths && args.sequences > 0) gpu::Decode(device, tiled);
  if (args.lengths && !args.starts) return;
  if (args.sequences > 0 && (PortableOnly() || !gpu::PrefillOnHopper(device, tiled))) {
    gpu::Prefill(device, tiled);
  }
  if (args.starts) gpu::FinishRows(device, tiled, false);
}

}  // namespace jk
