// One pass over heads for the whole RoPE family and write_kv: add a residual, normalise, rotate,
// and store in an array or a cache. Each step is optional.
#pragma once

#include "common/device.h"
#include "common/paged_cache.h"
#include "common/rotation.h"

namespace jk {

// The query, key or value heads. Head h of a row starts at row * stride + h * head_dim.
struct HeadGroup {
  int heads = 0;  // in each row
  bool rotate = false, normalize = false;
  AnyFloats weight;
  const void* in = nullptr;
  void* out = nullptr;  // null if the heads go to the cache
  int64_t in_stride = 0, out_stride = 0;

  // Forward. The first two lie as `in` does.
  const void* residual = nullptr;
  void* sum = nullptr;
  PagedArray cache;

  // Backward, where `in` and `out` are gradients. The first two lie as `out` does.
  const void* saved = nullptr;  // what the forward pass normalised
  const void* sum_grad = nullptr;
  float* weight_grad = nullptr;
  float* partials = nullptr;  // scratch for weight_grad: [partial_rows, head_dim]
};

struct RopeArgs {
  static constexpr int kGroups = 3;

  DType dtype;
  int64_t rows;  // A token is `shards` rows, each with its share of the heads.
  int shards = 1;
  int head_dim;
  HeadGroup groups[kGroups];
  Rotation rotation;
  float eps = 0, weight_offset = 0;

  const int32_t* slots = nullptr;
  DType cache_dtype = DType::kOther;
  int64_t pages = 0;
  int page_size = 1;

  int64_t partial_rows = 0;
};

void Rope(const Device& device, const RopeArgs& args);

// The backward pass with a norm: the rotation, then rms_norm's backward pass. Without a norm, the
// backward pass is Rope with the rotation transposed.
void NormRopeBackward(const Device& device, const RopeArgs& args);

}  // namespace jk
