// The weight decoder: quantised runs as bfloat16, for the matrix units.
#pragma once

#include "gpu/async_copy.h"
#include "gpu/blocks.h"
#include "gpu/mma_hopper.h"

namespace jk::gpu {

// visit(F{}) in device code. One kernel then serves every format.
template <typename Visitor>
JK_DEVICE void VisitFormatOnDevice(QType qtype, Visitor visit) {
  switch (qtype) {
#define JK_VISIT(name) \
  case QType::k##name: \
    return visit(name{});
    JK_INTEGER_FORMATS(JK_VISIT)
    JK_VISIT(FP8)
#undef JK_VISIT
  }
}

// Levels of up to eight bits are exact in bfloat16, so NVIDIA's paired arithmetic can scale them.
// That rounds the scale too. Codes are centred first, or a minimum would magnify that error.
template <typename F>
struct PairedCodes {
  static constexpr bool kExist = kWarpSize == 32 && F::kLevels != Levels::kFp8;
  static constexpr int kCentre = F::kLevels != Levels::kLinear ? 128
                                 : F::kHasMinimum ? 1 << (F::kLowBits + F::kHighBits - 1)
                                                  : F::kZero;
  // Whether each code is half a byte, which is decoded where it lies.
  static constexpr bool kAreNibbles =
      kExist && F::kLowBits == 4 && F::kHighBits == 0 && F::kLevels != Levels::kIq4;

  JK_DEVICE static constexpr int Shift(int i) { return kAreNibbles ? i / 4 * 4 : 0; }

  // Two of codes 4i to 4i + 3, each << Shift(i). As the bits of a bfloat16, a byte is 2^-133 times
  // its value.
  JK_DEVICE static uint32_t Get(const StoredRun<F>& run, int i, int pair) {
    const uint32_t spread = pair ? 0x4342 : 0x4140;
    if (kAreNibbles) return PermuteBytes(run.low.words[i % 4], 0, spread) & 0x000f000f << Shift(i);
    return PermuteBytes(run.Word(i) ^ (kCentre == 128 ? 0x80808080 : 0), 0, spread);
  }
};

// Turns the words of one group of a run into values.
template <typename F>
class GroupDecoder {
  using Codes = PairedCodes<F>;
  static constexpr bool kPaired = Codes::kExist;
  static constexpr int kCentre = Codes::kCentre;

  GroupScale w_;
  uint32_t pair_;  // the scale, and the value of a centred code of 0

 public:
  GroupDecoder() = default;
  JK_DEVICE explicit GroupDecoder(GroupScale w) : w_(w) {
    const float scale = F::kLevels == Levels::kFp4 ? w.scale : 64 * w.scale;
    pair_ = PackPair<BFloat16>(scale, F::kHasMinimum ? kCentre * w.scale - w.minimum : scale);
  }

#if defined(JK_HOPPER_DEVICE)
  JK_DEVICE GroupDecoder FromLaneOfFour(int lane) const {
    static_assert(kPaired || !F::kHasMinimum);
    GroupDecoder other;
    if constexpr (kPaired) other.pair_ = hopper::ShuffleInFour(pair_, lane);
    if constexpr (!kPaired) other.w_ = {hopper::ShuffleInFour(w_.scale, lane), 0};
    return other;
  }
#endif

  // Values 4i to 4i + 3 of the run.
  JK_DEVICE Packed<BFloat16, 4> operator()(const StoredRun<F>& run, int i) const {
    if constexpr (!kPaired) {
      const uint32_t word = run.Word(i);
      const float offset = -kByteBias<F> * w_.scale - w_.minimum;
      Floats<4> values;
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = BiasedLevel<F>(word, j) * w_.scale + offset;
      return Pack<BFloat16>(values);
    } else {
      const uint32_t scales = F::kHasMinimum ? TwiceHalf(pair_, 0) : pair_,
                     offsets = F::kHasMinimum ? TwiceHalf(pair_, 1) : kNegativeZeros;
      Packed<BFloat16, 4> values;
#pragma unroll
      for (int j = 0; j < 2; ++j)
        values.words[j] = MultiplyAddPairs(CentredLevels(run, i, j), scales, offsets);
      return values;
    }
  }

 private:
  // In 64ths, but for FP4.
  JK_DEVICE static uint32_t CentredLevels(const StoredRun<F>& run, int i, int pair) {
    const uint32_t codes = Codes::Get(run, i, pair), shift = Codes::Shift(i);
    // With its sign in bit 15 and the rest in bits 6 to 8, an FP4 code is 2^-127 times its level.
    if constexpr (F::kLevels == Levels::kFp4)
      return MultiplyAddPairs(codes * (0x1040 >> shift) & 0x81c081c0, 0x7f007f00, kNegativeZeros);
    const uint32_t centres = BitCast<uint32_t>(-kCentre / 64.0f) / 0x10000 * 0x10001;
    return MultiplyAddPairs(codes, (0x7f00 - (shift << 7)) * 0x10001, centres);
  }
};

// GroupDecoder with one paired multiply-add in place of two. The caller adds Middle() times the sum
// of x, and multiplies its sums by kFactor, which leaves room for scales up to 2^23.
template <typename F>
class QuickDecoder {
  using Codes = PairedCodes<F>;
  uint32_t scales_, offsets_, middle_;

  JK_DEVICE static uint32_t Twice(float x) { return PackPair<BFloat16>(x, x); }

  // Two of values 4i to 4i + 3: a byte from the table of sizes, under a byte with the sign.
  JK_DEVICE static uint32_t Fp4Levels(const StoredRun<F>& run, int i, int pair) {
    const uint32_t word = run.low.words[i % 4], is_high = i / 4;
    const uint32_t sizes =
        LookUpBytes(kTableWord<F, 0>, kTableWord<F, 1>, (word & 0x77777777) >> 16 * pair);
    const uint32_t signs = (is_high ? word : word << 4) & 0x80808080;
    return PermuteBytes(sizes, signs, 0x5240 + 0x2020 * pair + 0x0101 * is_high);
  }

 public:
  static constexpr float kFactor = 0x1p29f;

  QuickDecoder() = default;
  JK_DEVICE explicit QuickDecoder(GroupScale w) {
    scales_ = Twice(w.scale * 0x1p104f);
    offsets_ =
        F::kLevels == Levels::kFp4
            ? kNegativeZeros
            : MultiplyAddPairs(scales_, (0x8000 | Codes::kCentre) * 0x10001u, kNegativeZeros);
    middle_ = Twice(Codes::kCentre * w.scale - w.minimum);
  }

  // The value of a centred code of 0, twice, for a format with minimums.
  JK_DEVICE uint32_t Middle() const { return middle_; }

  JK_DEVICE Packed<BFloat16, 4> operator()(const StoredRun<F>& run, int i) const {
    constexpr bool kFp4 = F::kLevels == Levels::kFp4;
    constexpr uint32_t kSixteenths = 0x3d803d80;
    const uint32_t scales =
        !kFp4 && Codes::Shift(i) ? MultiplyAddPairs(scales_, kSixteenths, kNegativeZeros) : scales_;
    Packed<BFloat16, 4> values;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      values.words[j] =
          MultiplyAddPairs(kFp4 ? Fp4Levels(run, i, j) : Codes::Get(run, i, j), scales, offsets_);
    }
    return values;
  }
};

// Values 8 chunk to 8 chunk + 7 of a run. `chunk` is a constant.
template <typename F, typename Decoder>
JK_DEVICE Packed<BFloat16, 8> DecodeChunk(const StoredRun<F>& run, int chunk,
                                          const Decoder& decode) {
  const Packed<BFloat16, 4> low = decode(run, 2 * chunk), high = decode(run, 2 * chunk + 1);
  return {{low.words[0], low.words[1], high.words[0], high.words[1]}};
}

template <typename F>
JK_DEVICE Packed<BFloat16, 8> DecodeChunk(const StoredRun<F>& run, int chunk) {
  return DecodeChunk(run, chunk, GroupDecoder<F>(run.header.Scale(8 * chunk / F::kGroup)));
}

}  // namespace jk::gpu
