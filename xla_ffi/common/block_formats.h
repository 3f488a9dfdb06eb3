// The block formats of quantised weights, as jaxkernels/arrays/block_formats.py defines them.
//
// value = scale * level(code) - minimum, with one scale and minimum for each group. Kernels work in
// runs of 32 values, numbered through the whole matrix. In a plane of b-bit fields a run is b
// little-endian words, and values 4i to 4i + 3 are the bytes of word i % b, shifted by b * (i / b).
#pragma once

#include "common/dtypes.h"

namespace jk {

class Call;

inline constexpr int kRun = 32;

// A block's bytes in the scales plane; d, m and dmin are float16.
enum class Header {
  kScale,          // d
  kScaleOffset,    // d, m; the minimum is -m
  kExponent,       // e; the scale is 2^(e - 128)
  kFloat,          // a float32 scale, which up to four blocks share
  kSignedFactors,  // d, then an int8 s a group; the scale is d s
  kBytePairs,      // d, dmin, then bytes (s, t) a group; scale d s, minimum dmin t
  kNibblePairs,    // the same, with s in the low and t in the high half of one byte
};

// code - zero; the code as int8; a table; the code as FP8
enum class Levels { kLinear, kInt8, kIq4, kFp4, kFp8 };

inline constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                          1,    13,   25,  38,  53,  69,  89,  113};
inline constexpr int8_t kFp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct GroupScale {
  float scale, minimum;
};

template <int kLow, int kHigh, Header kKind, int kZeroCode = 0, int kGroupSize = 32,
          Levels kLevelKind = Levels::kLinear>
struct BlockFormat {
  static constexpr int kLowBits = kLow, kHighBits = kHigh, kZero = kZeroCode, kGroup = kGroupSize;
  static constexpr Header kHeader = kKind;
  static constexpr Levels kLevels = kLevelKind;
  static constexpr bool kHasTable = kLevels == Levels::kIq4 || kLevels == Levels::kFp4;
  static constexpr bool kHasMinimum =
      kKind == Header::kScaleOffset || kKind == Header::kBytePairs || kKind == Header::kNibblePairs;
  static constexpr bool kHasFactors = kKind >= Header::kSignedFactors;

  static constexpr int kBlockRuns = kHasFactors ? 8 : 1, kRunGroups = kRun / kGroup;
  static constexpr int kBlockGroups = kBlockRuns * kRunGroups;
  static constexpr int kLowBytes = 4 * kLow, kHighBytes = 4 * kHigh;  // of a run
  // A header is the bytes that the whole block shares, then each group's factors.
  static constexpr int kSharedBytes = kKind == Header::kExponent               ? 1
                                      : kHasMinimum || kKind == Header::kFloat ? 4
                                                                               : 2;
  static constexpr int kFactorBytes = kKind == Header::kBytePairs ? 2 : kHasFactors ? 1 : 0;
  static constexpr int kHeaderBytes = kSharedBytes + kBlockGroups * kFactorBytes;

  // Entries 4i to 4i + 3 of the table.
  static constexpr uint32_t TableWord(int i) {
    uint32_t word = 0;
    for (int j = 0; j < 4; ++j) {
      const uint8_t level = (kLevels == Levels::kIq4 ? kIq4Levels : kFp4Levels)[4 * i + j];
      word |= uint32_t{level} << 8 * j;
    }
    return word;
  }

  // `shared` and `factors` are a header's bytes, from the lowest up. `half` widens a float16.
  template <typename Half>
  static JK_INLINE GroupScale Scale(uint32_t shared, uint32_t factors, Half half) {
    if constexpr (kKind == Header::kExponent) {
      return {BitCast<float>(shared < 2 ? 0x200000u << shared : (shared - 1) << 23), 0.0f};
    } else if constexpr (kKind == Header::kFloat) {
      return {BitCast<float>(shared), 0.0f};
    } else if constexpr (kKind == Header::kScale) {
      return {half(shared), 0.0f};
    } else if constexpr (kKind == Header::kScaleOffset) {
      return {half(shared), -half(shared >> 16)};
    } else if constexpr (kKind == Header::kSignedFactors) {
      return {half(shared) * static_cast<int8_t>(factors), 0.0f};
    } else {
      constexpr int kBits = 4 * kFactorBytes, kMask = (1 << kBits) - 1;
      return {half(shared) * (factors & kMask), half(shared >> 16) * (factors >> kBits & kMask)};
    }
  }
};

// clang-format off
using Q8_0   = BlockFormat<8, 0, Header::kScale,          0, 32, Levels::kInt8>;
using Q4_0   = BlockFormat<4, 0, Header::kScale,          8>;
using Q4_1   = BlockFormat<4, 0, Header::kScaleOffset>;
using Q5_0   = BlockFormat<4, 1, Header::kScale,         16>;
using Q5_1   = BlockFormat<4, 1, Header::kScaleOffset>;
using Q2_K   = BlockFormat<2, 0, Header::kNibblePairs,    0, 16>;
using Q3_K   = BlockFormat<2, 1, Header::kSignedFactors,  4, 16>;
using Q4_K   = BlockFormat<4, 0, Header::kBytePairs>;
using Q5_K   = BlockFormat<4, 1, Header::kBytePairs>;
using Q6_K   = BlockFormat<4, 2, Header::kSignedFactors, 32, 16>;
using IQ4_NL = BlockFormat<4, 0, Header::kScale,          0, 32, Levels::kIq4>;
using IQ4_XS = BlockFormat<4, 0, Header::kSignedFactors,  0, 32, Levels::kIq4>;
using MXFP4  = BlockFormat<4, 0, Header::kExponent,       0, 32, Levels::kFp4>;
using FP8    = BlockFormat<8, 0, Header::kFloat,          0, 32, Levels::kFp8>;
// clang-format on

// Those whose levels are integers: all but FP8.
#define JK_INTEGER_FORMATS(X) \
  X(Q8_0)                     \
  X(Q4_0)                     \
  X(Q4_1) X(Q5_0) X(Q5_1) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_NL) X(IQ4_XS) X(MXFP4)

enum class QType {
#define JK_ENUMERATOR(name) k##name,
  JK_INTEGER_FORMATS(JK_ENUMERATOR) kFP8
#undef JK_ENUMERATOR
};

// These call visit(F{}) with the format that qtype names. Host code only.
template <typename Visitor>
void VisitIntegerFormat(QType qtype, Visitor&& visit) {
#define JK_VISIT(name) \
  if (qtype == QType::k##name) return visit(name{});
  JK_INTEGER_FORMATS(JK_VISIT)
#undef JK_VISIT
  Require(false, "FP8 weights take no int8 activations");
}

template <typename Visitor>
void VisitFormat(QType qtype, Visitor&& visit) {
  qtype == QType::kFP8 ? visit(FP8{}) : VisitIntegerFormat(qtype, visit);
}

struct QuantizedMatrix {
  QType qtype;
  int scale_shift;     // 2^this blocks share a header; 0 but for FP8
  int64_t rows, runs;  // runs in a row
  const uint8_t* codes;
  const uint8_t* high_bits;
  const uint8_t* scales;
};

// Reads the operands codes, high_bits and scales and the option qtype, and checks that they agree.
QuantizedMatrix ReadQuantizedMatrix(const Call& call);

}  // namespace jk
