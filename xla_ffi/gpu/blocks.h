// Reads quantised blocks into registers.
#pragma once

#include "common/block_formats.h"
#include "gpu/bytes.h"
#include "gpu/read_once.h"

namespace jk::gpu {

// Kernels number runs with 32 bits, which reaches 2^37 weights.
inline void RequireGpuLayout(const QuantizedMatrix& matrix) {
  Require(matrix.rows * matrix.runs <= UINT32_MAX && matrix.runs < INT32_MAX / 64,
          "the weight is too large");
  Require(Aligned(matrix.codes, matrix.high_bits, matrix.scales), "the weight is misaligned");
}

// Where item `index` of a row lies in a plane of `items` a row.
template <int kItemBytes>
JK_DEVICE const uint8_t* Locate(const uint8_t* plane, uint32_t row, uint32_t items,
                                uint32_t index) {
  return plane + uint64_t{row * items + index} * kItemBytes;
}

// The bytes of a block's header that one run needs.
template <typename F>
struct RunHeader {
  uint32_t shared, factors;

  JK_DEVICE static const uint8_t* Find(const QuantizedMatrix& matrix, uint32_t row, uint32_t run) {
    const int shift = F::kHeader == Header::kFloat ? matrix.scale_shift : 0;
    return Locate<F::kHeaderBytes>(matrix.scales, row,
                                   static_cast<uint32_t>(matrix.runs) / F::kBlockRuns >> shift,
                                   run / F::kBlockRuns >> shift);
  }

  JK_DEVICE void Read(const QuantizedMatrix& matrix, uint32_t row, uint32_t run) {
    ReadAt(Find(matrix, row, run), run);
  }

  JK_DEVICE void ReadAt(const uint8_t* header, uint32_t run) {
    constexpr int kBytes = F::kFactorBytes * F::kRunGroups;
    shared = LoadPacked<F::kSharedBytes>(header).words[0], factors = 0;
    if constexpr (F::kHasFactors) {
      factors =
          LoadPacked<kBytes>(header + F::kSharedBytes + run % F::kBlockRuns * kBytes).words[0];
    }
  }

  JK_DEVICE GroupScale Scale(int group) const {
    if constexpr (F::kHeader == Header::kBytePairs) {  // in fewer instructions
      const float2 d = UnpackPair<Float16>(shared);
      return {d.x * PermuteBytes(factors, 0, 0x4440), d.y * PermuteBytes(factors, 0, 0x4441)};
    }
    return F::Scale(shared, factors >> 8 * F::kFactorBytes * group, Half{});
  }

  struct Half {
    JK_DEVICE float operator()(uint32_t bits) const { return UnpackPair<Float16>(bits).x; }
  };
};

template <typename F, int kIndex>
inline constexpr uint32_t kTableWord = F::TableWord(kIndex);

// Word i of a run as four int8: codes for linear levels, else the levels themselves. `low` and
// `high` are the words of the two planes that hold it.
template <typename F>
JK_DEVICE uint32_t DecodeWord(uint32_t low, uint32_t high, int i) {
  constexpr int kLow = F::kLowBits, kHigh = F::kHighBits;
  uint32_t codes = low >> i / kLow * kLow & ((1u << kLow) - 1) * 0x01010101u;
  if constexpr (kHigh > 0) {
    const int shift = i / kHigh * kHigh - kLow;
    codes |= (shift < 0 ? high << -shift : high >> shift) & ((1u << kHigh) - 1) * 0x01010101u
                                                                << kLow;
  }
  if constexpr (F::kHasTable) {
    const uint32_t nibbles = PermuteBytes(codes | codes >> 4, 0, 0x4420);
    return PermuteBytes(PermuteBytes(kTableWord<F, 0>, kTableWord<F, 1>, nibbles & 0x7777),
                        PermuteBytes(kTableWord<F, 2>, kTableWord<F, 3>, nibbles & 0x7777),
                        0x3210 | (nibbles >> 1 & 0x4444));
  }
  return codes;
}

// A decoded word's bytes as floats, each kByteBias<F> above its level. Dropping a byte into a
// mantissa is several times faster than converting it.
template <typename F>
inline constexpr float kByteBias = F::kLevels == Levels::kFp8      ? 0
                                   : F::kLevels == Levels::kLinear ? 128 + F::kZero
                                                                   : 32768 + 128;

template <typename F>
JK_DEVICE float BiasedLevel(uint32_t word, int byte) {
  if constexpr (F::kLevels == Levels::kFp8) {
    const float2 pair = UnpackPair<Fp8>(word >> byte / 2 * 16);
    return byte % 2 ? pair.y : pair.x;
  }
  return BitCast<float>(F::kLevels == Levels::kLinear
                            ? PermuteBytes(word, 0x43000000, 0x7044 | byte << 8)
                            : PermuteBytes(word ^ 0x80808080, 0x47000000, 0x7404 | byte << 4));
}

// A run of 32 weights, as stored.
template <typename F>
struct StoredRun {
  Packed<uint8_t, F::kLowBytes> low;
  Packed<uint8_t, Max(F::kHighBytes, 4)> high;
  RunHeader<F> header;

  JK_DEVICE void Read(const QuantizedMatrix& matrix, uint32_t row, uint32_t run) {
    low = LoadReadOnce<F::kLowBytes>(Locate<F::kLowBytes>(matrix.codes, row, matrix.runs, run));
    if constexpr (F::kHighBits > 0) {
      high =
          LoadPacked<F::kHighBytes>(Locate<F::kHighBytes>(matrix.high_bits, row, matrix.runs, run));
    }
    header.Read(matrix, row, run);
  }

  JK_DEVICE uint32_t Word(int i) const {
    return DecodeWord<F>(low.words[i % F::kLowBits],
                         F::kHighBits ? high.words[i % Max(F::kHighBits, 1)] : 0, i);
  }
};

// One run of each of kRows rows, which moves along them with few instructions.
template <typename F, int kRows>
class RunColumn {
  uint32_t run_, numbers_[kRows];  // in a row, and through the whole matrix

 public:
  JK_DEVICE RunColumn(const QuantizedMatrix& matrix, const uint32_t (&rows)[kRows]) : run_(0) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) numbers_[i] = rows[i] * uint32_t(matrix.runs);
  }

  // Moves on by so many runs, but not past the last. `is_last_part` is as in LoadPartOfLine.
  JK_DEVICE void Read(const QuantizedMatrix& matrix, uint32_t further, StoredRun<F> (&runs)[kRows],
                      bool is_last_part) {
    constexpr int kFactorBytes = F::kFactorBytes * F::kRunGroups;
    further = Min(further, uint32_t(matrix.runs) - 1 - run_), run_ += further;
    const int shift = F::kHeader == Header::kFloat ? matrix.scale_shift : 0;
    const uint8_t* factors =
        matrix.scales + (F::kSharedBytes + run_ % F::kBlockRuns * kFactorBytes);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const uint64_t number = numbers_[i] += further, block = numbers_[i] / F::kBlockRuns >> shift;
      runs[i].low =
          LoadPartOfLine<F::kLowBytes>(matrix.codes + number * F::kLowBytes, is_last_part);
      if constexpr (F::kHighBits > 0)
        runs[i].high = LoadPacked<F::kHighBytes>(matrix.high_bits + number * F::kHighBytes);
      RunHeader<F>& header = runs[i].header;
      header = {LoadPacked<F::kSharedBytes>(matrix.scales + block * F::kHeaderBytes).words[0]};
      if constexpr (F::kHasFactors)
        header.factors = LoadPacked<kFactorBytes>(factors + block * F::kHeaderBytes).words[0];
    }
  }
};

}  // namespace jk::gpu
