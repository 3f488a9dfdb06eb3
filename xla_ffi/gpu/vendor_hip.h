// The vendor seam on AMD's CDNA GPUs. Include gpu/vendor.h, which describes it.
#pragma once

#include <hip/hip_runtime.h>

#if defined(__HIP_DEVICE_COMPILE__) && !defined(__gfx90a__) && !defined(__gfx942__)
#error "The ROCm kernels need 64 lanes and MFMA, and support gfx90a and gfx942 only"
#endif

#include "gpu/launch_shape.h"

#define JK_GRID_CONSTANT

// The second argument is chosen for NVIDIA's registers and shared memory. Here it would only spill.
#undef __launch_bounds__
#define JK_FIRST(first, ...) first
#define __launch_bounds__(...) \
  __attribute__((amdgpu_flat_work_group_size(1, JK_FIRST(__VA_ARGS__, ))))

// Debian 12 has HIP 5's headers, which need two repairs.
#if HIP_VERSION_MAJOR < 6
// Their coordinates are proxy objects, from which templates would deduce the wrong type.
#define threadIdx (dim3(threadIdx.x, threadIdx.y, threadIdx.z))
#define blockIdx (dim3(blockIdx.x, blockIdx.y, blockIdx.z))
#define blockDim (dim3(blockDim.x, blockDim.y, blockDim.z))
#define gridDim (dim3(gridDim.x, gridDim.y, gridDim.z))

// Their __syncthreads calls this, which device libraries that know gfx942 no longer define.
extern "C" JK_DEVICE void __atomic_work_item_fence(__cl_mem_fence_flags, __memory_order,
                                                   __memory_scope scope) {
  if (scope == __memory_scope_work_group) {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
  } else {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
  }
}
#endif

namespace jk::gpu {

inline constexpr int kWarpSize = 64;

template <typename T>
JK_DEVICE T ShuffleXor(T value, int mask) {
  return __shfl_xor(value, mask, kWarpSize);
}

template <typename T>
JK_DEVICE T Shuffle(T value, int lane) {
  return __shfl(value, lane & (kWarpSize - 1), kWarpSize);
}

JK_DEVICE uint64_t Ballot(bool predicate) { return __ballot(predicate); }

// Lanes run in lockstep, so this only keeps memory accesses on their own side of it.
JK_DEVICE void SyncWarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <typename T>
JK_DEVICE T* DynamicShared() {
  extern __shared__ __attribute__((aligned(16))) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

JK_DEVICE float FastExp2(float x) { return __builtin_amdgcn_exp2f(x); }
JK_DEVICE float FastDivide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }
JK_DEVICE float RoughTanh(float x) { return tanhf(x); }

// FP8 is converted in software: gfx90a has no such instructions, and gfx942's know only e4m3fnuz.
template <typename T>
JK_DEVICE float2 UnpackPair(uint32_t bits) {
  using Bits = decltype(T::bits);
  const Bits lo = bits, hi = bits >> 8 * sizeof(T);
  if constexpr (std::is_same_v<T, Float16>) {
    return {float(BitCast<_Float16>(lo)), float(BitCast<_Float16>(hi))};
  } else {
    return {ToFloat(T{lo}), ToFloat(T{hi})};
  }
}

template <typename T>
JK_DEVICE uint32_t PackPair(float lo, float hi) {
  if constexpr (std::is_same_v<T, Float16>) {
    return BitCast<uint16_t>(_Float16(lo)) | uint32_t{BitCast<uint16_t>(_Float16(hi))} << 16;
  } else {
    return FromFloat<T>(lo).bits | uint32_t{FromFloat<T>(hi).bits} << 8 * sizeof(T);
  }
}

inline void Check(hipError_t status) {
  if (status == hipSuccess) return;
  static_cast<void>(hipGetLastError());  // so that the next call does not report this failure again
  std::string message = hipGetErrorString(status);
  if (status == hipErrorNoBinaryForGpu || status == hipErrorInvalidDeviceFunction) {
    message += ": jaxkernels was not built for this GPU; it supports gfx90a and gfx942";
  }
  throw std::runtime_error(message);
}

inline int Attribute(hipDeviceAttribute_t attribute) {
  int device, value;
  Check(hipGetDevice(&device));
  Check(hipDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int Multiprocessors() { return Attribute(hipDeviceAttributeMultiprocessorCount); }
inline int MaxSharedBytes() { return Attribute(hipDeviceAttributeMaxSharedMemoryPerBlock); }

template <typename Kernel>
int ResidentBlocks(Kernel kernel, int threads, size_t shared_bytes = 0) {
  int blocks;
  Check(hipOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, reinterpret_cast<const void*>(kernel),
                                                     threads, shared_bytes));
  Require(blocks > 0, "this GPU has too little shared memory or too few registers for the kernel");
  return blocks * Multiprocessors();
}

template <typename... Params, typename... Args>
void Launch(void (*kernel)(Params...), LaunchShape shape, const Device& device,
            const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  // AMD counts a grid in threads, with 32 bits.
  Require(uint64_t{shape.grid.x} * shape.block.x <= UINT32_MAX, "too much work for one launch");
  // This form returns the launch's own status. From ROCm 7 on, the thread's last error may be that
  // of any earlier call, such as an allocation that XLA went on to retry.
  const auto launch = [&](Params... params) {
    void* pointers[] = {&params..., nullptr};
    return hipLaunchKernel(reinterpret_cast<const void*>(kernel), shape.grid, shape.block, pointers,
                           shape.shared_bytes, static_cast<hipStream_t>(device.stream));
  };
  Check(launch(args...));
}

// Kernels never overlap here.
JK_DEVICE void AwaitEarlierKernels() {}
JK_DEVICE void AdmitNextKernel() {}

template <typename... Params, typename... Args>
void LaunchEarly(void (*kernel)(Params...), LaunchShape shape, const Device& device,
                 const Args&... args) {
  Launch(kernel, shape, device, args...);
}

}  // namespace jk::gpu
