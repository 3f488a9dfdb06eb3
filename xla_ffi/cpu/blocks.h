// Reads quantised blocks into vectors.
#pragma once

#include "common/block_formats.h"
#include "cpu/int8.h"

namespace jk::cpu {

// A run's 32 codes fill kRunParts vectors, which are narrower than Ints on AVX-512.
inline constexpr int kRunLanes = Min(kLanes, 8), kRunParts = 8 / kRunLanes;
using RunInts = VectorOf<int32_t, 4 * kRunLanes>::Type;
using RunUints = Like<uint32_t, RunInts>;
using RunFloats = Like<float, RunInts>;
using RunBytes = Like<uint8_t, RunInts>;

using detail::Read;
using detail::Write;

// The kBits-bit fields of one part of a run, a byte each, shifted left by kShift.
template <int kBits, int kShift>
JK_INLINE RunUints ReadFields(const uint8_t* run, int part) {
  constexpr uint32_t kMask = ((1u << kBits) - 1) * 0x01010101u << kShift;
  if constexpr (kBits == 8) {
    return Read<RunUints>(run + part * sizeof(RunUints));
  } else if constexpr (kBits == 1) {
    RunUints bit;
    for (int i = 0; i < kRunLanes; ++i) bit[i] = 0x01010101u << (part * kRunLanes + i);
    return RunUints(RunBytes(Read<uint32_t>(run) & bit) == RunBytes(bit)) & kMask;
#if defined(__AVX2__)
  } else if constexpr (kBits == 4) {
    const __m256i both = _mm256_broadcastsi128_si256(Read<__m128i>(run));
    return RunUints(_mm256_blend_epi32(both, _mm256_srli_epi32(both, 4), 0xf0)) & kMask;
  } else {
    const RunUints words = RunUints(_mm256_set1_epi64x(Read<int64_t>(run)));
    return (words >> RunUints{0, 0, 2, 2, 4, 4, 6, 6} << kShift) & kMask;
  }
#else
  } else if constexpr (kBits == 4) {
    return (Read<RunUints>(run) >> 4 * part) & kMask;
  } else {
    const uint64_t words = Read<uint64_t>(run) >> 4 * part;
    return (RunUints(Like<uint64_t, RunUints>{words, words >> 2}) << kShift) & kMask;
  }
#endif
}

// One part of a run as bytes: unsigned codes for linear levels, else the int8 levels themselves.
template <typename F>
JK_INLINE RunInts ReadCodes(const QuantizedMatrix& matrix, int64_t run, int part) {
  RunUints codes = ReadFields<F::kLowBits, 0>(matrix.codes + run * F::kLowBytes, part);
  if constexpr (F::kHighBits > 0) {
    codes |= ReadFields<F::kHighBits, F::kLowBits>(matrix.high_bits + run * F::kHighBytes, part);
  }
  if constexpr (F::kHasTable) {
    const int8_t* table = F::kLevels == Levels::kIq4 ? kIq4Levels : kFp4Levels;
#if defined(__AVX2__)
    const __m256i both = _mm256_broadcastsi128_si256(Read<__m128i>(table));
    return RunInts(_mm256_shuffle_epi8(both, __m256i(codes)));
#elif defined(__aarch64__)
    return RunInts(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(codes)));
#else
      RunBytes levels = RunBytes(codes);
      for (int i = 0; i < 16; ++i) levels[i] = table[levels[i]];
      return RunInts(levels);
#endif
  }
  return RunInts(codes);
}

template <typename F>
using ProductFor =
    std::conditional_t<F::kLevels == Levels::kLinear,
                       UnsignedProduct<Max(F::kLowBits + F::kHighBits, 4)>, SignedProduct>;

JK_INLINE float WidenHalf(uint32_t bits) {
#if defined(__F16C__)
  return _cvtsh_ss(bits);
#else
  return ToFloat(Float16{static_cast<uint16_t>(bits)});
#endif
}

// Groups, like runs, are numbered through the whole matrix.
template <typename F>
JK_INLINE GroupScale ReadScale(const QuantizedMatrix& matrix, uint64_t group) {
  const uint8_t* header = matrix.scales + group / F::kBlockGroups * F::kHeaderBytes;
  uint32_t shared = 0, factors = 0;
  std::memcpy(&shared, header, F::kSharedBytes);
  header += F::kSharedBytes + group % F::kBlockGroups * F::kFactorBytes;
  std::memcpy(&factors, header, F::kFactorBytes);
  return F::Scale(shared, factors, WidenHalf);
}

struct GroupScales {
  RunFloats scale, minimum;
};

// The same for kRunLanes groups, which must not straddle blocks of several groups.
template <typename F>
JK_INLINE GroupScales ReadScales(const QuantizedMatrix& matrix, uint64_t group) {
#if defined(__AVX2__)
  const uint8_t* header = matrix.scales + group / F::kBlockGroups * F::kHeaderBytes;
  const uint8_t* factors = header + F::kSharedBytes + group % F::kBlockGroups * F::kFactorBytes;
  const auto shared = [&](int i) JK_LAMBDA {
    return RunFloats(_mm256_cvtph_ps(_mm_set1_epi16(Read<int16_t>(header + 2 * i))));
  };
  const auto floats = [](auto v) JK_LAMBDA { return RunFloats(_mm256_cvtepi32_ps(__m256i(v))); };
  if constexpr (F::kHeader == Header::kScale) {
    return {_mm256_cvtph_ps(Read<__m128i>(header)), RunFloats{}};
  } else if constexpr (F::kHeader == Header::kSignedFactors) {
    return {shared(0) * floats(_mm256_cvtepi8_epi32(_mm_loadu_si64(factors))), RunFloats{}};
  } else if constexpr (F::kHasFactors) {
    constexpr int kBits = 4 * F::kFactorBytes;
    const RunInts pairs = RunInts(kBits == 8 ? _mm256_cvtepu16_epi32(Read<__m128i>(factors))
                                             : _mm256_cvtepu8_epi32(_mm_loadu_si64(factors)));
    return {shared(0) * floats(pairs & ((1 << kBits) - 1)), shared(1) * floats(pairs >> kBits)};
  }
#else
  if constexpr (F::kHeader == Header::kScale) {
    return {Load(reinterpret_cast<const Float16*>(matrix.scales) + group), RunFloats{}};
  }
#endif
  GroupScales scales;
  for (int i = 0; i < kRunLanes; ++i) {
    const GroupScale one = ReadScale<F>(matrix, group + i);
    scales.scale[i] = one.scale, scales.minimum[i] = one.minimum;
  }
  return scales;
}

}  // namespace jk::cpu
