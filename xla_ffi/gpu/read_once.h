// The vendor seam for loads of data that is read once.
#pragma once

#include "gpu/vector.h"

namespace jk::gpu {

// LoadPacked for memory that the kernel does not write, and that should leave the caches first.
template <int N, typename T>
JK_DEVICE Packed<T, N> LoadReadOnce(const T* from) {
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof(T) * N % 16 == 0) {
    Packed<T, N> packed;
#pragma unroll
    for (int i = 0; i < sizeof(T) * N / 4; i += 4) {
      uint32_t* to = packed.words + i;
      asm volatile("ld.global.nc.L1::evict_first.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(reinterpret_cast<const uint32_t*>(from) + i));
    }
    return packed;
  }
#endif
  return LoadPacked<N>(from);
}

// The same where a warp takes a line of the cache in parts of 16 bytes a lane. All of the line is
// fetched at once, and stays until `is_last_part`, which the whole warp agrees on.
template <int N, typename T>
JK_DEVICE Packed<T, N> LoadPartOfLine(const T* from, bool is_last_part) {
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof(T) * N == 16) {
    uint64_t leaves, stays;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(leaves));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(stays));
    Packed<T, N> packed;
    uint32_t* to = packed.words;
    asm volatile("ld.global.nc.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from), "l"(is_last_part ? leaves : stays));
    return packed;
  }
#endif
  return LoadReadOnce<N>(from);
}

}  // namespace jk::gpu
