#include "attention/gpu.h"

#include "gpu/async_copy.h"

namespace jk::gpu {

TiledArgs ForTiles(const AttentionArgs& args) {
  const PagedCache& cache = args.cache;
  const int run = kChunkBytes / SizeOf(cache.dtype);
  TiledArgs tiled{args, Divisor(cache.page_size), Divisor(args.group)};
  tiled.adjusts_scores = args.softcap > 0 || args.slopes;
  tiled.whole_query_chunks =
      Aligned(args.q, args.out) &&
      (cache.head_dim | cache.value_dim) * SizeOf(args.dtype) % kChunkBytes == 0;
  tiled.whole_key_chunks = Aligned(cache.k.data, cache.v.data) && cache.head_dim % run == 0;
  tiled.whole_value_chunks = tiled.whole_key_chunks && cache.v.contiguous();
  tiled.transposed_values =
      tiled.whole_key_chunks && !cache.v.contiguous() && cache.page_size % run == 0;
  tiled.value_run_shift = tiled.transposed_values ? __builtin_ctz(cache.page_size / run) : 0;
  return tiled;
}

}  // namespace jk::gpu
