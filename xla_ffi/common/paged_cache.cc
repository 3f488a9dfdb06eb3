#include "common/paged_cache.h"

#include "common/call.h"

namespace jk {
namespace {

void SetScales(PagedArray& array, const Buffer& scales, int heads) {
  if (!scales) return;
  array.scale_stride = scales.rank > 0;
  array.scales = scales.Expect(DType::kFloat32, array.scale_stride ? heads : 1).as<const float>();
}

}  // namespace

PagedCache ReadPagedCache(const Call& call, DType activations) {
  const Buffer k = call.In("k_cache"), v = call.In("v_cache").ExpectLike(k);
  Require(k.dtype == activations || IsFp8(k.dtype), "the cache has the wrong type");
  Require(v.rank == 4, "v_cache must have four axes");

  PagedCache cache;
  PagedArray& keys = cache.k;
  int64_t heads, page_size, head_dim;
  const std::string_view layout = call.Text("layout");
  if (layout == "heads_first") {
    heads = v.dim(0), cache.pages = v.dim(1), page_size = v.dim(2), head_dim = v.dim(3);
    keys.token_stride = head_dim;
    keys.page_stride = page_size * head_dim;
    keys.head_stride = cache.pages * keys.page_stride;
    cache.v = keys;
  } else if (layout == "tokens_first") {
    cache.pages = v.dim(0), page_size = v.dim(1), heads = v.dim(2), head_dim = v.dim(3);
    keys.head_stride = head_dim;
    keys.token_stride = heads * head_dim;
    keys.page_stride = page_size * keys.token_stride;
    cache.v = keys;
  } else {
    Require(layout == "split", "unknown cache layout");
    cache.pages = v.dim(0), heads = v.dim(1), head_dim = v.dim(2), page_size = v.dim(3);
    const int run = 16 / SizeOf(k.dtype);
    Require(head_dim % run == 0, "a split cache needs heads of whole 16-byte runs");
    keys.head_stride = head_dim * page_size;
    keys.page_stride = heads * keys.head_stride;
    cache.v = keys;
    keys.run_shift = __builtin_ctz(run), keys.token_stride = run, keys.run_stride = page_size * run;
    cache.v.run_shift = 0, cache.v.token_stride = 1, cache.v.run_stride = page_size;
  }
  Require(page_size > 0, "a page must hold a token");
  Require(Max(Max(heads, page_size), head_dim) < (1 << PagedArray::kWholeHead),
          "a cache axis is too long");

  cache.dtype = k.dtype;
  cache.heads = heads, cache.page_size = page_size, cache.head_dim = cache.value_dim = head_dim;
  cache.k.data = k.data, cache.v.data = v.data;
  SetScales(cache.k, call.OptionalIn("k_scale"), cache.heads);
  SetScales(cache.v, call.OptionalIn("v_scale"), cache.heads);
  return cache;
}

PagedCache LatentPages(const Buffer& rows, DType activations, int64_t value_dim) {
  const int64_t page_size = rows.dim(1), dim = rows.dim(2);
  Require(page_size > 0 && Max(page_size, dim) < (1 << PagedArray::kWholeHead),
          "a page must hold a token, and no axis of it be too long");
  Require(value_dim > 0 && value_dim <= dim, "value_dim is out of range");
  PagedArray array{rows.Expect(activations, rows.dim(0) * page_size * dim).data};
  array.token_stride = dim, array.page_stride = page_size * dim;
  return {array, array, rows.dtype, rows.dim(0), int(page_size), 1, int(dim), int(value_dim), true};
}

}  // namespace jk
