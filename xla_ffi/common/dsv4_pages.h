// FlashMLA's FP8 pages, as DeepSeek-V4 uses them. A page of n tokens holds n rows of 576 bytes
// (448 e4m3fn values in 7 groups of 64, then 64 rotated bfloat16 values), then n records of 8 bytes
// (each group's scale as a biased power of two, and one unused byte).
#pragma once

#include "common/dtypes.h"

namespace jk {

struct Buffer;

struct Dsv4Pages {
  static constexpr int kWidth = 512, kRotary = 64, kQuantized = kWidth - kRotary;
  static constexpr int kGroup = 64, kGroups = kQuantized / kGroup;
  static constexpr int kRowBytes = kQuantized + 2 * kRotary, kScaleBytes = 8;

  uint8_t* data = nullptr;
  int64_t pages = 0, page_bytes = 0;
  int page_size = 1;

  struct Token {
    uint8_t* row;  // aligned to 16 bytes if `data` is
    uint8_t* scales;

    JK_INLINE Fp8* quantized() const { return reinterpret_cast<Fp8*>(row); }
    JK_INLINE BFloat16* rotated() const { return reinterpret_cast<BFloat16*>(row + kQuantized); }
  };

  JK_INLINE bool Holds(int32_t slot) const { return InRange(slot, pages * page_size); }
  JK_INLINE Token At(uint32_t slot) const {
    const uint32_t page = slot / page_size;
    const int64_t offset = slot - page * page_size;
    uint8_t* start = data + page * page_bytes;
    return {start + kRowBytes * offset,
            start + int64_t{kRowBytes} * page_size + kScaleBytes * offset};
  }

  // The smallest power of two that is at least max(amax, 1e-4) / 448. As 448 is 1.75 * 2^8, the
  // exponent goes up by one when the mantissa is above 1.75.
  static JK_INLINE uint8_t EncodeScale(float amax) {
    return ((BitCast<uint32_t>(Max(1e-4f, amax)) + 0x1fffff) >> 23) - 8;
  }
  static JK_INLINE float DecodeScale(uint8_t code) {
    return code == 255 ? NaN() : BitCast<float>(uint32_t{code} << 23);
  }
  static JK_INLINE float InverseScale(uint8_t code) { return BitCast<float>((254u - code) << 23); }
};

// Checks a uint8 [pages, page_bytes] buffer.
Dsv4Pages ReadDsv4Pages(const Buffer& cache);

}  // namespace jk
