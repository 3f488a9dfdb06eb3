// Reductions in a fixed order, whose result every participant receives.
#pragma once

#include "gpu/vendor.h"

namespace jk::gpu {

struct Plus {
  template <typename T>
  JK_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Maximum {  // ignores NaN
  JK_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Least {  // of integers, or of floats that are not NaN
  template <typename T>
  JK_DEVICE T operator()(T a, T b) const {
    return Min(a, b);
  }
};

struct Greatest {
  template <typename T>
  JK_DEVICE T operator()(T a, T b) const {
    return Max(a, b);
  }
};

// Over each aligned group of `lanes` lanes, a power of two. The whole warp must call it.
template <typename T, typename Combine>
JK_DEVICE T WarpReduce(T value, Combine combine, int lanes = kWarpSize) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (mask < lanes) value = combine(value, ShuffleXor(value, mask));
  }
  return value;
}

JK_DEVICE int32_t WarpMax(int32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  return WarpReduce(value, Greatest{});
#endif
}

// Over the blockDim.x threads of a row of the block: a power of two below a warp, or whole warps.
// The whole block must call it.
template <typename T, typename Combine>
JK_DEVICE T RowReduce(T value, Combine combine) {
  __shared__ T partials[1024 / kWarpSize];
  value = WarpReduce(value, combine, blockDim.x);
  if (blockDim.x <= kWarpSize) return value;
  const int warps = blockDim.x / kWarpSize;
  T* row = partials + threadIdx.y * warps;
  __syncthreads();  // An earlier call may still be reading.
  if (threadIdx.x % kWarpSize == 0) row[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = row[0];
#pragma unroll 1
  for (int warp = 1; warp < warps; ++warp) value = combine(value, row[warp]);
  return value;
}

// The same, with fewer instructions, for a block that is one row of kThreads, a power of two.
template <int kThreads, typename T, typename Combine>
JK_DEVICE T BlockReduce(T value, Combine combine) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ T partials[kWarps];
  value = WarpReduce(value, combine);
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return WarpReduce(partials[threadIdx.x % kWarps], combine, kWarps);
}

}  // namespace jk::gpu
