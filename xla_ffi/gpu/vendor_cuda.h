// The vendor seam on NVIDIA GPUs. Include gpu/vendor.h, which describes it.
#pragma once

#include <cuda_runtime.h>

#include "gpu/launch_shape.h"

#define JK_GRID_CONSTANT __grid_constant__

namespace jk::gpu {

inline constexpr int kWarpSize = 32;

template <typename T>
JK_DEVICE T ShuffleXor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

template <typename T>
JK_DEVICE T Shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

JK_DEVICE uint64_t Ballot(bool predicate) { return __ballot_sync(~0u, predicate); }
JK_DEVICE void SyncWarp() { __syncwarp(); }

template <typename T>
JK_DEVICE T* DynamicShared() {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

JK_DEVICE float FastExp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

JK_DEVICE float FastDivide(float a, float b) { return __fdividef(a, b); }

JK_DEVICE float RoughTanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The first value is in the low bits.
template <typename T>
JK_DEVICE float2 UnpackPair(uint32_t bits) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    float2 pair;
    asm("{.reg .f16 lo, hi; mov.b32 {lo, hi}, %2; cvt.f32.f16 %0, lo; cvt.f32.f16 %1, hi;}"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(bits));
    return pair;
#if __CUDA_ARCH__ >= 890
  } else if constexpr (std::is_same_v<T, Fp8>) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(bits)));
    return UnpackPair<Float16>(halves);
#endif
  } else {
    return {ToFloat(T{static_cast<uint8_t>(bits)}), ToFloat(T{static_cast<uint8_t>(bits >> 8)})};
  }
}

template <typename T>
JK_DEVICE uint32_t PackPair(float lo, float hi) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(hi), "f"(lo));
  } else if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(hi), "f"(lo));
#if __CUDA_ARCH__ >= 890
  } else if constexpr (std::is_same_v<T, Fp8>) {
    uint16_t bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(hi), "f"(lo));
    bits = bytes;
#endif
  } else {
    bits = FromFloat<T>(lo).bits | uint32_t{FromFloat<T>(hi).bits} << 8;
  }
  return bits;
}

inline void Check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report this failure again
  std::string message = cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message +=
        ": jaxkernels needs sm_80 or later. For such a GPU, reinstall it on this machine, "
        "or with CUDAARCHS naming the GPU";
  }
  throw std::runtime_error(message);
}

inline int Attribute(cudaDeviceAttr attribute) {
  int device, value;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int Multiprocessors() { return Attribute(cudaDevAttrMultiProcessorCount); }
inline int MaxSharedBytes() { return Attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

// A block gets 48 KB unasked. The limit is the kernel's, for all threads of the host, so it is only
// ever set to its maximum: no call then depends on those before it, or undoes another's.
template <typename Kernel>
void AllowSharedBytes(Kernel kernel, size_t shared_bytes) {
  if (shared_bytes == 0) return;
  cudaFuncAttributes compiled;
  Check(cudaFuncGetAttributes(&compiled, kernel));
  if (shared_bytes <= size_t(compiled.maxDynamicSharedSizeBytes)) return;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             MaxSharedBytes() - compiled.sharedSizeBytes));
}

template <typename Kernel>
int ResidentBlocks(Kernel kernel, int threads, size_t shared_bytes = 0) {
  AllowSharedBytes(kernel, shared_bytes);
  int blocks;
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  Require(blocks > 0, "this GPU has too little shared memory or too few registers for the kernel");
  return blocks * Multiprocessors();
}

template <typename... Params, typename... Args>
void LaunchWith(cudaLaunchAttribute (&attributes)[3], unsigned count, void (*kernel)(Params...),
                LaunchShape shape, const Device& device, const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  AllowSharedBytes(kernel, shape.shared_bytes);
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{shape.grid,         shape.block,
                                  shape.shared_bytes, static_cast<cudaStream_t>(device.stream),
                                  attributes,         count};
  Check(cudaLaunchKernelEx(&config, kernel, args...));
}

template <typename... Params, typename... Args>
void Launch(void (*kernel)(Params...), LaunchShape shape, const Device& device,
            const Args&... args) {
  cudaLaunchAttribute attributes[3] = {};
  LaunchWith(attributes, 0, kernel, shape, device, args...);
}

// Hopper's programmatic dependent launch. Code compiled for an older GPU cannot wait for it.
template <typename... Params, typename... Args>
void LaunchEarly(void (*kernel)(Params...), LaunchShape shape, const Device& device,
                 const Args&... args) {
  cudaFuncAttributes compiled = {};
  if (device.follows_kernel) Check(cudaFuncGetAttributes(&compiled, kernel));
  if (compiled.ptxVersion < 90) return Launch(kernel, shape, device, args...);
  cudaLaunchAttribute attributes[3] = {{cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  unsigned count = 1;
#if CUDART_VERSION >= 12080
  if (shape.shared_budget > 0) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout =
        Min<size_t>(100 * shape.shared_budget / MaxSharedBytes(), 100);
  }
#endif
  LaunchWith(attributes, count, kernel, shape, device, args...);
}

JK_DEVICE void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

JK_DEVICE void AdmitNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace jk::gpu
