// One accessor for the keys or values of every cache layout.
#pragma once

#include "common/dtypes.h"

namespace jk {

struct Buffer;
class Call;

// Element d of a head lies at Row(...) + Element(d). A head is cut into runs of 2^run_shift
// adjacent elements: one run in heads_first and tokens_first, 16 bytes in split keys, and single
// elements in split values. Offsets count elements.
struct PagedArray {
  static constexpr int kWholeHead = 30;

  void* data = nullptr;
  const float* scales = nullptr;  // FP8 only; null means 1
  int scale_stride = 0;           // 0 for one scale, 1 for one for each head
  int run_shift = kWholeHead;
  int64_t head_stride = 0, page_stride = 0, token_stride = 0, run_stride = 0;

  JK_INLINE bool contiguous() const { return run_shift == kWholeHead; }
  JK_INLINE float Scale(int head) const { return scales ? scales[head * scale_stride] : 1.0f; }
  JK_INLINE int64_t Row(int head, int64_t page, int64_t token) const {
    return head * head_stride + page * page_stride + token * token_stride;
  }
  JK_INLINE int64_t Element(int d) const {
    return (d >> run_shift) * run_stride + (d & ((1 << run_shift) - 1));
  }
};

struct PagedCache {
  PagedArray k, v;
  DType dtype = DType::kOther;
  int64_t pages = 0;
  int page_size = 1, heads = 0, head_dim = 0, value_dim = 0;
  bool is_latent = false;  // A value is then the start of its key.
};

// Reads the operands k_cache, v_cache, k_scale and v_scale and the option layout, and checks that
// they agree and that the cache holds `activations` or FP8.
PagedCache ReadPagedCache(const Call& call, DType activations);
// The same for a latent cache's rows, [pages, page_size, dim].
PagedCache LatentPages(const Buffer& rows, DType activations, int64_t value_dim);

}  // namespace jk
