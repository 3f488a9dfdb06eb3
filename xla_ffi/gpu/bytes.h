// The vendor seam for words of four bytes.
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

}  // namespace jk::gpu
