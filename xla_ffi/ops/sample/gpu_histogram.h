// A histogram of 64-bit sums in shared memory. A block of kThreads calls each method together,
// but for Count and Add.
#pragma once

#include "gpu/vendor.h"
#include "ops/sample/selection.h"

namespace jk::selection {

inline constexpr int kThreads = 256;

class SharedHistogram {
 public:
  JK_DEVICE uint64_t operator[](int bin) const {
    return uint64_t{high_[Slot(bin)]} << 32 | low_[Slot(bin)];
  }

  JK_DEVICE void Clear() {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwned; ++i) Set(i * kThreads + threadIdx.x, 0);
    __syncthreads();
  }

  JK_DEVICE void Count(int bin) { atomicAdd(low_ + Slot(bin), 1u); }
  JK_DEVICE void Add(int bin, uint64_t n) {
    const uint32_t low = n;
    const bool carry = atomicAdd(low_ + Slot(bin), low) + low < low;
    if (const uint32_t high = (n >> 32) + carry) atomicAdd(high_ + Slot(bin), high);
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
    if (lane == gpu::kWarpSize - 1) warp_sums_[warp] = through;
    __syncthreads();
#pragma unroll
    for (int w = 0; w < kThreads / gpu::kWarpSize; ++w) through += w < warp ? warp_sums_[w] : 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) Set(threadIdx.x * kOwned + i, through - own + sums[i]);
    __syncthreads();
  }

  // Each warp finds the group of bins, then the bin.
  JK_DEVICE int Reaching(uint64_t target) const {
    constexpr int kGroup = kBins / gpu::kWarpSize;
    const int lane = threadIdx.x % gpu::kWarpSize;
    const auto passed = [&](int bin) { return __popcll(gpu::Ballot((*this)[bin] < target)); };
    const int group = Min<int>(passed(lane * kGroup + kGroup - 1), gpu::kWarpSize - 1) * kGroup;
    return group + Min<int>(passed(group + Min(lane, kGroup - 1)), kGroup - 1);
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

 private:
  static constexpr int kOwned = kBins / kThreads, kBanks = 32;

  // The gaps put bins that are a power of two apart in different banks.
  static JK_DEVICE uint32_t Slot(uint32_t bin) { return bin + bin / kBanks; }
  JK_DEVICE void Set(int bin, uint64_t n) { low_[Slot(bin)] = n, high_[Slot(bin)] = n >> 32; }

  // In halves, because 64-bit atomics on shared memory are a slow loop.
  uint32_t low_[kBins + kBins / kBanks], high_[kBins + kBins / kBanks];
  uint64_t warp_sums_[kThreads / gpu::kWarpSize];
};

}  // namespace jk::selection
