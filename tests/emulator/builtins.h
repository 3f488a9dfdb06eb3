// What CUDA and HIP give a kernel under the same name.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>

#include "emulator/fibers.h"

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define JK_VECTOR_TYPES(name, T)                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };
JK_VECTOR_TYPES(float, float)
JK_VECTOR_TYPES(int, int)
JK_VECTOR_TYPES(uint, unsigned)
#undef JK_VECTOR_TYPES

inline void __syncthreads(jk::gpu::emulator::Site site = {}) { jk::gpu::emulator::MeetBlock(site); }
inline void __threadfence() {}

inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }

// Only one fiber runs at a time.
template <typename T>
T atomicAdd(T* address, std::common_type_t<T> value) {
  static_assert(std::is_integral_v<T>, "a float sum in no fixed order would not be repeatable");
  const T old = *address;
  *address = old + value;
  return old;
}
