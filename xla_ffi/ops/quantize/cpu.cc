#include "cpu/math.h"
#include "cpu/threads.h"
#include "ops/quantize/quantize.h"

namespace jk {
namespace {

using namespace cpu;

template <bool kFourBits>
void QuantizeBlock(const QuantizeArgs& args, int64_t block) {
  constexpr int kVectors = kRun / kLanes, kBytes = kFourBits ? kRun / 2 : kRun;
  uint8_t* codes = args.codes + block * kBytes;
  Floats values[kVectors], largest{}, poison{};
  for (int i = 0; i < kVectors; ++i) {
    values[i] = Load(args.values, block * kRun + i * kLanes, Whole{});
    largest = Larger(Abs(values[i]), largest), poison += values[i] * 0.0f;
  }
  if (Sum(poison) != 0) {
    args.scales[block] = FromFloat<Float16>(NaN());
    std::memset(codes, 0, kBytes);
    return;
  }
  float extreme = Largest(largest);
  if constexpr (kFourBits) {
    Floats place = Splat(-kRun);  // negated, so that the first is the largest
    for (int i = kVectors - 1; i >= 0; --i) {
      const Floats places = __builtin_convertvector(-LaneIds() - i * kLanes, Floats);
      place = Abs(values[i]) == extreme ? places : place;
    }
    extreme = args.values[block * kRun - static_cast<int>(Largest(place))];
  }
  const float scale = BlockScale(extreme, kFourBits), inverse = InverseScale(scale);
  args.scales[block] = FromFloat<Float16>(scale);

  // A step between each product and its sum keeps the compiler from fusing their roundings.
  const auto code = [&](int i) JK_LAMBDA {
    const Floats level = values[i] * inverse;
    if (kFourBits) return __builtin_convertvector(Smaller(level, Splat(7.0f)) + 8.5f, Ints);
    const Ints magnitude = __builtin_convertvector(Abs(level) + kJustUnderHalf, Ints);
    return (level < 0 ? -magnitude : magnitude) & 0xff;
  };
  for (int i = 0; i < kBytes / kLanes; ++i) {
    Narrow8(codes + i * kLanes, Uints(kFourBits ? code(i) | code(i + kVectors / 2) << 4 : code(i)));
  }
}

}  // namespace

void Quantize(const Device& device, const QuantizeArgs& args) {
  const auto quantize = args.four_bits ? QuantizeBlock<true> : QuantizeBlock<false>;
  ParallelFor(device, args.blocks, 2 * kRun, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) quantize(args, block);
  });
}

}  // namespace jk
