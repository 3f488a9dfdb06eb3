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

// Turns the words of one group of a run into values.
template <typename F>
class GroupDecoder {
  // Levels of up to eight bits are exact in bfloat16, so NVIDIA's paired arithmetic can scale them.
  // That rounds the scale too. Codes are centred first, or a minimum would magnify that error.
  static constexpr bool kPaired = kWarpSize == 32 && F::kLevels != Levels::kFp8;
  static constexpr int kCentre = F::kLevels != Levels::kLinear ? 128
                                 : F::kHasMinimum ? 1 << (F::kLowBits + F::kHighBits - 1)
                                                  : F::kZero;

  GroupScale w_;
  uint32_t pair_;  // the scale, and the value of a centred code of 0

 public:
  // Whether each code is half a byte, which is decoded where it lies.
  static constexpr bool kIsNibbles =
      kPaired && F::kLowBits == 4 && F::kHighBits == 0 && F::kLevels != Levels::kIq4;

  GroupDecoder() = default;
  JK_DEVICE explicit GroupDecoder(GroupScale w) : w_(w) {
    const float scale = F::kLevels == Levels::kFp4 ? w.scale : 64 * w.scale;
    pair_ = PackPair<BFloat16>(scale, F::kHasMinimum ? kCentre * w.scale - w.minimum : scale);
  }

#if defined(JK_HOPPER_DEVICE)
  JK_DEVICE GroupDecoder FromLaneOfFour(int lane) const {
    static_assert(kPaired || !F::kHasMinimum);
    GroupDecoder other;
    if constexpr (kPaired) other.pair_ = __shfl_sync(~0u, pair_, lane, 4);
    if constexpr (!kPaired) other.w_ = {__shfl_sync(~0u, w_.scale, lane, 4), 0};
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
    const uint32_t spread = pair ? 0x4342 : 0x4140, shift = kIsNibbles ? i / 4 * 4 : 0;
    const uint32_t codes =
        kIsNibbles ? PermuteBytes(run.low.words[i % 4], 0, spread) & 0x000f000f << shift
                   : PermuteBytes(run.Word(i) ^ (kCentre == 128 ? 0x80808080 : 0), 0, spread);
    // With its sign in bit 15 and the rest in bits 6 to 8, an FP4 code is 2^-127 times its level.
    if constexpr (F::kLevels == Levels::kFp4)
      return MultiplyAddPairs(codes * (0x1040 >> shift) & 0x81c081c0, 0x7f007f00, kNegativeZeros);
    // As the bits of a bfloat16, a byte is 2^-133 times its value.
    const uint32_t centres = BitCast<uint32_t>(-kCentre / 64.0f) / 0x10000 * 0x10001;
    return MultiplyAddPairs(codes, (0x7f00 - (shift << 7)) * 0x10001, centres);
  }
};

// Values 8 chunk to 8 chunk + 7 of a run. `chunk` is a constant.
template <typename F>
JK_DEVICE Packed<BFloat16, 8> DecodeChunk(const StoredRun<F>& run, int chunk) {
  const GroupDecoder<F> decode(run.header.Scale(8 * chunk / F::kGroup));
  const Packed<BFloat16, 4> low = decode(run, 2 * chunk), high = decode(run, 2 * chunk + 1);
  return {{low.words[0], low.words[1], high.words[0], high.words[1]}};
}

}  // namespace jk::gpu
