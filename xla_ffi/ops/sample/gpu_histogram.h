// A histogram of 64-bit sums in shared memory. A block of kThreads calls each method but Add.
#pragma once

#include "gpu/vendor.h"
#include "ops/sample/selection.h"

namespace jk::selection {

inline constexpr int kThreads = 256;

// In halves, because 64-bit atomics on shared memory are a slow loop.
struct SharedHistogram {
  static constexpr int kOwned = kBins / kThreads;
  uint32_t low[kBins], high[kBins];
  uint64_t warp_sums[kThreads / gpu::kWarpSize];

  JK_DEVICE uint64_t operator[](int bin) const { return uint64_t{high[bin]} << 32 | low[bin]; }
  JK_DEVICE void Set(int bin, uint64_t n) { low[bin] = n, high[bin] = n >> 32; }

  JK_DEVICE void Clear() {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwned; ++i) Set(i * kThreads + threadIdx.x, 0);
    __syncthreads();
  }

  JK_DEVICE void Add(int bin, uint64_t n) {
    const uint32_t low_part = n;
    const bool carry = atomicAdd(low + bin, low_part) + low_part < low_part;
    if (const uint32_t high_part = (n >> 32) + carry) atomicAdd(high + bin, high_part);
  }

  // Turns the bins into running sums.
  JK_DEVICE void Accumulate() {
    const int lane = threadIdx.x % gpu::kWarpSize, warp = threadIdx.x / gpu::kWarpSize;
    __syncthreads();
    uint64_t sums[kOwned], own = 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) sums[i] = own += (*this)[threadIdx.x * kOwned + i];
    uint64_t through = own;
#pragma unroll
    for (int step = 1; step < gpu::kWarpSize; step *= 2) {
      const uint64_t earlier = gpu::Shuffle(through, Max(lane - step, 0));
      if (lane >= step) through += earlier;
    }
    if (lane == gpu::kWarpSize - 1) warp_sums[warp] = through;
    __syncthreads();
#pragma unroll
    for (int w = 0; w < kThreads / gpu::kWarpSize; ++w) through += w < warp ? warp_sums[w] : 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) Set(threadIdx.x * kOwned + i, through - own + sums[i]);
    __syncthreads();
  }

  // To and from bins in global memory.
  JK_DEVICE void AddTo(unsigned long long* bins) const {
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      const int bin = i * kThreads + threadIdx.x;
      if (const unsigned long long n = (*this)[bin]) atomicAdd(bins + bin, n);
    }
  }
  JK_DEVICE void Read(const unsigned long long* bins) {
    uint64_t values[kOwned];
#pragma unroll
    for (int i = 0; i < kOwned; ++i) values[i] = bins[i * kThreads + threadIdx.x];
#pragma unroll
    for (int i = 0; i < kOwned; ++i) Set(i * kThreads + threadIdx.x, values[i]);
  }
};

}  // namespace jk::selection
