// A row that fits in one block's registers is read once. A wider one takes two launches.
#include "gpu/reduce.h"
#include "gpu/strip.h"
#include "ops/softmax/softmax.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kPieceThreads = kSoftmaxPiece / Strip::kSize, kMaxThreads = 1024;

enum class Pass { kWhole, kMeasure, kWrite };

struct Arrays {
  Rows x, y_grad, out;
};

JK_DEVICE float Exponential(float difference, float rate) {
  return FastExp2(difference * (rate * kLog2E));
}

// The row's sums. `own` is piece threadIdx.x, which the caller has loaded early to hide the wait.
template <bool kBackward>
JK_DEVICE SoftmaxSums Merge(SoftmaxSums own, const SoftmaxSums* pieces, uint32_t count,
                            float rate) {
  const auto rescale = [&](SoftmaxSums sums, float max) {
    const float factor = Exponential(sums.max - SoftmaxSums{max}.origin(), rate);
    return SoftmaxSums{max, sums.total * factor, sums.dot * factor};
  };
#pragma unroll 1
  for (uint32_t i = threadIdx.x + kPieceThreads; i < count; i += kPieceThreads) {
    const float max = fmaxf(own.max, pieces[i].max);
    const SoftmaxSums a = rescale(own, max), b = rescale(pieces[i], max);
    own = {max, a.total + b.total, a.dot + b.dot};
  }
  own = rescale(own, BlockReduce<kPieceThreads>(own.max, Maximum{}));
  return {own.max, BlockReduce<kPieceThreads>(own.total, Plus{}),
          kBackward ? BlockReduce<kPieceThreads>(own.dot, Plus{}) : 0};
}

template <Pass kPass, bool kBackward, int kMost = kPieceThreads>
__global__ void __launch_bounds__(kMost, kMost == kMaxThreads ? 1
                                         : kBackward          ? 4
                                                              : 6)
    SoftmaxKernel(const SoftmaxArgs args, const Arrays arrays, const Divisor pieces) {
  // The second launch starts with the pieces that the first has just left in the cache.
  const uint32_t block = kPass == Pass::kWrite ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const uint32_t row_block = pieces.Quotient(block);
  const int64_t row = int64_t{row_block} * blockDim.y + threadIdx.y;
  const uint32_t piece = block - row_block * pieces.value, begin = piece * kSoftmaxPiece;
  const uint32_t visible = row < args.rows ? args.Visible(row) : 0;

  const auto reduce = [](float value, auto combine) {
    if constexpr (kPass == Pass::kWhole) return RowReduce(value, combine);
    return BlockReduce<kPieceThreads>(value, combine);
  };

  const SoftmaxSums* partials = args.partials + (block - piece);
  SoftmaxSums sums{-Infinity(), 0, 0};
  if (kPass == Pass::kWrite && threadIdx.x < pieces.value) sums = partials[threadIdx.x];
  Strip z(begin, kPass == Pass::kWhole ? blockDim.x : kPieceThreads), y_grad = z;
  z.Load(arrays.x, row, visible);
  if constexpr (kBackward) {
    y_grad.Load(arrays.y_grad, row, visible);
    y_grad.FillFrom(visible, 0);
  }
#pragma unroll
  for (int i = 0; i < Strip::kSize; ++i) z[i] *= args.sign;
  z.FillFrom(visible, -Infinity());

  if constexpr (kPass == Pass::kWrite) {
    sums = Merge<kBackward>(sums, partials, pieces.value, args.rate);
  } else {
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) sums.max = fmaxf(sums.max, z[i]);
    sums.max = reduce(sums.max, Maximum{});
  }
#pragma unroll
  for (int i = 0; i < Strip::kSize; ++i) z[i] = Exponential(z[i] - sums.origin(), args.rate);

  if constexpr (kPass != Pass::kWrite) {
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) {
      sums.total += z[i];
      if constexpr (kBackward) sums.dot += z[i] * y_grad[i];
    }
    sums.total = reduce(sums.total, Plus{});
    sums.dot = kBackward ? reduce(sums.dot, Plus{}) : 0;
  }
  if constexpr (kPass == Pass::kMeasure) {
    if (threadIdx.x == 0) args.partials[block] = sums;
  } else if (row < args.rows) {
    const float inverse = FastDivide(1, sums.total);
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) {
      z[i] *= inverse;
      if constexpr (kBackward) z[i] *= (y_grad[i] - sums.dot * inverse) * args.scale;
    }
    if (kBackward || !(sums.total > 0)) z.FillFrom(visible, 0);  // Otherwise they are 0 already.
    z.Store(arrays.out, row, args.width);
  }
}

template <bool kBackward>
void Run(const Device& device, const SoftmaxArgs& args) {
  const auto rows = [&](const void* data) { return Rows(data, args.dtype, args.width); };
  const Arrays arrays{rows(args.x), rows(args.y_grad), rows(args.out)};
  if (args.width <= kMaxThreads * Strip::kSize) {
    const dim3 block = StripBlock(args.width, kMaxThreads);
    return Launch(block.x > kPieceThreads ? SoftmaxKernel<Pass::kWhole, kBackward, kMaxThreads>
                                          : SoftmaxKernel<Pass::kWhole, kBackward>,
                  {Blocks(args.rows, block.y), block}, device, args, arrays, Divisor(1));
  }
  const LaunchShape shape{Blocks(args.rows * args.pieces(), 1), kPieceThreads};
  const Divisor pieces(args.pieces());
  Launch(SoftmaxKernel<Pass::kMeasure, kBackward>, shape, device, args, arrays, pieces);
  Launch(SoftmaxKernel<Pass::kWrite, kBackward>, shape, device, args, arrays, pieces);
}

}  // namespace

void Softmax(const Device& device, const SoftmaxArgs& args) {
  args.y_grad ? Run<true>(device, args) : Run<false>(device, args);
}

}  // namespace jk
