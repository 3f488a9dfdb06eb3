// The weight decoder: quantised runs as bfloat16, for the matrix units.
#pragma once

#include "gpu/async_copy.h"
#include "gpu/blocks.h"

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
  // Codes of a few bits are exact in bfloat16, so NVIDIA's paired arithmetic can scale them. That
  // rounds the scale too. Codes are centred first, or a minimum would magnify that error.
  static constexpr bool kPaired =
      kWarpSize == 32 && (F::kLevels == Levels::kLinear || F::kLevels == Levels::kFp4);
  static constexpr int kCentre = F::kHasMinimum ? 1 << (F::kLowBits + F::kHighBits - 1) : F::kZero;

  GroupScale w_;
  uint32_t scales_, offsets_;

 public:
  JK_DEVICE explicit GroupDecoder(GroupScale w) : w_(w) {
    const float offset = kCentre * w.scale - w.minimum;
    scales_ = PackPair<BFloat16>(w.scale, w.scale);
    offsets_ = F::kHasMinimum ? PackPair<BFloat16>(offset, offset) : kNegativeZeros;
  }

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
      Packed<BFloat16, 4> values;
#pragma unroll
      for (int j = 0; j < 2; ++j)
        values.words[j] = MultiplyAddPairs(CentredLevels(run, i, j), scales_, offsets_);
      return values;
    }
  }

 private:
  JK_DEVICE static uint32_t CentredLevels(const StoredRun<F>& run, int i, int pair) {
    const uint32_t spread = pair ? 0x4342 : 0x4140;
    if constexpr (F::kLevels == Levels::kLinear) {  // 0x4300 + code is 128 + code.
      const uint32_t biased = PermuteBytes(run.Word(i), 0x43, spread);
      return MultiplyAddPairs(biased, 0x3f803f80, (0xc300u + kCentre) * 0x10001);
    } else {
      // With its sign in bit 15 and the rest in bits 6 to 8, an FP4 code is 2^-127 times its level.
      const uint32_t codes =
          PermuteBytes(run.low.words[i % 4] >> i / 4 * 4 & 0x0f0f0f0f, 0, spread);
      return MultiplyAddPairs(codes * 0x1040 & 0x81c081c0, 0x7f007f00, kNegativeZeros);
    }
  }
};

// Values 8 chunk to 8 chunk + 7 of a run. `chunk` is a constant.
template <typename F>
JK_DEVICE Packed<BFloat16, 8> DecodeChunk(const StoredRun<F>& run, int chunk) {
  const GroupDecoder<F> decode(run.header.Scale(8 * chunk / F::kGroup));
  const Packed<BFloat16, 4> low = decode(run, 2 * chunk), high = decode(run, 2 * chunk + 1);
  return {{low.words[0], low.words[1], high.words[0], high.words[1]}};
}

// Sends for the cache lines at which a run starts.
template <typename F>
JK_DEVICE void PrefetchRun(const QuantizedMatrix& matrix, uint32_t row, uint32_t run) {
  if (run >= matrix.runs) return;
  Prefetch(Locate<F::kLowBytes>(matrix.codes, row, matrix.runs, run));
  if constexpr (F::kHighBits > 0)
    Prefetch(Locate<F::kHighBytes>(matrix.high_bits, row, matrix.runs, run));
  Prefetch(RunHeader<F>::Find(matrix, row, run));
}

}  // namespace jk::gpu
