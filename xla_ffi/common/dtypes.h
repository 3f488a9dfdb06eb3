// The library's own 16-bit and FP8 types, with software conversions that round to nearest even.
// None of them passes through a float32 subnormal, which XLA's CPU threads flush to zero.
#pragma once

#include <type_traits>

#include "common/platform.h"

namespace jk {

enum class DType : int {
  kOther,
  kFloat32,
  kBFloat16,
  kFloat16,
  kFp8,      // e4m3fn
  kFp8Fnuz,  // e4m3fnuz
  kComplex64,
  kBool,
  kInt8,
  kUint8,
  kUint16,
  kInt32,
  kUint32,
};

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Fp8 {
  static constexpr float kMax = 448.0f;
  static constexpr int kBias = 7;
  uint8_t bits;
};
struct Fp8Fnuz {
  static constexpr float kMax = 240.0f;
  static constexpr int kBias = 8;
  uint8_t bits;
};

JK_INLINE constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}
JK_INLINE constexpr bool IsFp8(DType dtype) {
  return dtype == DType::kFp8 || dtype == DType::kFp8Fnuz;
}

JK_INLINE constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kComplex64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
    case DType::kUint32:
      return 4;
    case DType::kBFloat16:
    case DType::kFloat16:
    case DType::kUint16:
      return 2;
    default:
      return 1;
  }
}

namespace minifloat {

// The code of a non-negative finite float32 in a format of M mantissa bits and the given bias.
template <int M, int kBias>
JK_INLINE uint32_t Encode(uint32_t magnitude) {
  if (magnitude < ((128u - kBias) << 23)) {
    // Subnormal. Adding a number whose last place is the format's step makes the FPU round.
    constexpr uint32_t kAligner = (128u - kBias - M + 23) << 23;
    return BitCast<uint32_t>(BitCast<float>(magnitude) + BitCast<float>(kAligner)) - kAligner;
  }
  constexpr int kDropped = 23 - M;
  const uint32_t half = (1u << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
  return (magnitude - ((127u - kBias) << 23) + half) >> kDropped;
}

template <int M, int kBias>
JK_INLINE float Decode(uint32_t code) {
  if (code < (1u << M)) return static_cast<float>(code) * BitCast<float>((128u - kBias - M) << 23);
  return BitCast<float>((code << (23 - M)) + ((127u - kBias) << 23));
}

JK_INLINE float WithSign(float magnitude, uint32_t sign) {
  return BitCast<float>(BitCast<uint32_t>(magnitude) | sign << 31);
}

}  // namespace minifloat

JK_INLINE float ToFloat(float x) { return x; }
JK_INLINE float ToFloat(BFloat16 x) { return BitCast<float>(uint32_t{x.bits} << 16); }
JK_INLINE float ToFloat(Float16 x) {
  const uint32_t code = x.bits & 0x7fff;
  const float special = code == 0x7c00 ? Infinity() : NaN();
  return minifloat::WithSign(code >= 0x7c00 ? special : minifloat::Decode<10, 15>(code),
                             x.bits >> 15);
}
JK_INLINE float ToFloat(Fp8 x) {
  const uint32_t code = x.bits & 0x7f;
  if (code == 0x7f) return NaN();
  return minifloat::WithSign(minifloat::Decode<3, Fp8::kBias>(code), x.bits >> 7);
}
JK_INLINE float ToFloat(Fp8Fnuz x) {
  if (x.bits == 0x80) return NaN();
  return minifloat::WithSign(minifloat::Decode<3, Fp8Fnuz::kBias>(x.bits & 0x7f), x.bits >> 7);
}

// FP8 results are clipped to the type's range; NaN stays NaN.
template <typename T>
JK_INLINE T FromFloat(float x) {
  const uint32_t bits = BitCast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7fffffff, sign = bits >> 31;
  const bool nan = magnitude > 0x7f800000;
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(nan ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    const uint32_t code = Min(minifloat::Encode<10, 15>(magnitude), 0x7c00u);
    return {static_cast<uint16_t>(nan ? 0x7fff : code | sign << 15)};
  } else {
    const uint32_t clipped = Min(magnitude, BitCast<uint32_t>(float{T::kMax}));
    const uint32_t code = minifloat::Encode<3, T::kBias>(clipped);
    if constexpr (std::is_same_v<T, Fp8>) {
      return {static_cast<uint8_t>(nan ? 0x7f : code | sign << 7)};
    } else {  // No negative zero: that code is the NaN.
      return {static_cast<uint8_t>(nan ? 0x80 : code == 0 ? 0 : code | sign << 7)};
    }
  }
}

// Calls visit(T{}) with the activation type that dtype names. Host code only.
template <typename Visitor>
void VisitFloat(DType dtype, Visitor&& visit) {
  Require(IsFloat(dtype), "expected float32, bfloat16 or float16");
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  return visit(Float16{});
}

// A weight or table, whose type is a run-time value so that it multiplies no templates.
struct AnyFloats {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  JK_INLINE explicit operator bool() const { return data != nullptr; }
  JK_INLINE float operator[](int64_t i) const {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
    if (dtype == DType::kBFloat16) return ToFloat(static_cast<const BFloat16*>(data)[i]);
    return ToFloat(static_cast<const Float16*>(data)[i]);
  }
};

}  // namespace jk
