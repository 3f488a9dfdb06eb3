#include "common/dsv4_pages.h"

#include "common/call.h"

namespace jk {

Dsv4Pages ReadDsv4Pages(const Buffer& cache) {
  const int64_t page_bytes = cache.dim(-1);
  const int64_t page_size = page_bytes / (Dsv4Pages::kRowBytes + Dsv4Pages::kScaleBytes);
  Require(page_bytes % Dsv4Pages::kRowBytes == 0 && page_size > 0 && page_size <= INT32_MAX,
          "the cache's pages have the wrong size");
  return {cache.Expect(DType::kUint8, cache.size()).as<uint8_t>(), cache.leading(1), page_bytes,
          static_cast<int>(page_size)};
}

}  // namespace jk
