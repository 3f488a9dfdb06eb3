// The vendor seam for words of four bytes, and for loads of data that is read once.
#pragma once

#include "gpu/vector.h"

namespace jk::gpu {

// Byte i of the result is byte (selector >> 4i) & 7 of the eight in low and high. Bit 3 of each
// nibble of the selector must be clear.
JK_DEVICE uint32_t PermuteBytes(uint32_t low, uint32_t high, uint32_t selector) {
#if defined(__CUDA_ARCH__)
  return __byte_perm(low, high, selector);
#else
  uint32_t spread = (selector | selector << 8) & 0x00ff00ff;
  spread = (spread | spread << 4) & 0x07070707;
#if defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_perm(high, low, spread);
#else
  uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    result |= ((uint64_t{high} << 32 | low) >> 8 * (spread >> shift & 7) & 0xff) << shift;
  }
  return result;
#endif
#endif
}

// The same for a selector that is not a constant, whose bit 3 the compiler would clear again.
JK_DEVICE uint32_t LookUpBytes(uint32_t low, uint32_t high, uint32_t selector) {
#if defined(__CUDA_ARCH__)
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
#else
  return PermuteBytes(low, high, selector & 0xffff);
#endif
}

// sum + the dot product of two words of int8.
JK_DEVICE int DotBytes(uint32_t a, uint32_t b, int sum) {
#if defined(__CUDA_ARCH__)
  return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
#elif defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
  }
  return sum;
#endif
}

inline constexpr uint32_t kNegativeZeros = 0x80008000;  // Adding them changes nothing.

// A word's low or high half, in both. As an operand of paired arithmetic it costs nothing.
JK_DEVICE uint32_t TwiceHalf(uint32_t word, int half) {
  return PermuteBytes(word, word, half ? 0x3232 : 0x1010);
}

// a b + c, for words of two bfloat16.
JK_DEVICE uint32_t MultiplyAddPairs(uint32_t a, uint32_t b, uint32_t c) {
#if defined(__CUDA_ARCH__)
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
#else
  const float2 x = UnpackPair<BFloat16>(a), y = UnpackPair<BFloat16>(b),
               z = UnpackPair<BFloat16>(c);
  return PackPair<BFloat16>(x.x * y.x + z.x, x.y * y.y + z.y);
#endif
}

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

// The same where a warp takes a line of the cache in parts. All of it is fetched at once, and stays
// until `ends_line`, which the whole warp agrees on.
template <int N, typename T>
JK_DEVICE Packed<T, N> LoadStreamed(const T* from, bool ends_line) {
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof(T) * N == 16) {
    uint64_t leaves, stays;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(leaves));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(stays));
    Packed<T, N> packed;
    uint32_t* to = packed.words;
    asm volatile("ld.global.nc.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from), "l"(ends_line ? leaves : stays));
    return packed;
  }
#endif
  return LoadReadOnce<N>(from);
}

}  // namespace jk::gpu
