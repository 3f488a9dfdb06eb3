// The shapes of Hopper's tiles for quantised weights.
#include <algorithm>

#include "gemm/hopper.h"
#include "gemm/product.h"

namespace jk::gpu {

#if defined(JK_HOPPER_HOST)

using namespace hopper;

namespace {

// kLines of the weight by kTokens.
template <int kLines, int kTokens, int kDecoders, int kSlots, int kTokenSlots,
          bool kTransposed = false>
using Tiles = Loop<Quantized<kLines, kTransposed, kSlots, kDecoders * kGroupThreads>,
                   Dense<kTokens, false, kTokenSlots, kGroupThreads>, true>;
// So many sums leave no registers for threads that would gather tokens.
using Widest = Loop<Quantized<128, false, 2, kGroupThreads>, Dense<256, false, 4, 0>, true, 184>;

}  // namespace

bool QuantizedOnHopper(const Device& device, const ProductJob& job) {
  if (!Suits(job.down, DType::kBFloat16)) return false;
  if (job.transposed) return Run<Tiles<128, 128, 1, 4, 5, true>>(device, job, false);
  // Shared memory's bandwidth bounds a step, and each multiprocessor takes whole tiles.
  const auto cost = [&](int lines, int tokens) {
    const int64_t tiles = job.UsualRowTiles(tokens) * CeilDiv(job.outputs, lines);
    return CeilDiv(tiles, Multiprocessors()) * (2 * lines + tokens * (1 + lines / kGroupRows));
  };
  const int costs[] = {job.down.order.IsPlain() ? int(cost(128, 256)) : INT32_MAX,
                       int(cost(128, 128)), int(cost(128, 64)), int(cost(64, 64))};
  switch (Knob("TILE", std::min_element(costs, costs + 4) - costs)) {
    case 0:
      return Run<Widest>(device, job, false);
    case 1:
      return Run<Tiles<128, 128, 1, 4, 5>>(device, job, false);
    case 2:
      return Run<Tiles<128, 64, 2, 4, 8>>(device, job, false);
    default:
      return Run<Tiles<64, 64, 2, 6, 12>>(device, job, false);
  }
}

#else

bool QuantizedOnHopper(const Device&, const ProductJob&) { return false; }

#endif

}  // namespace jk::gpu
