// The shapes of Hopper's tiles, where both factors pass through shared memory as 16-bit values.
#include "gemm/hopper.h"
#include "gemm/product.h"

namespace jk::gpu {

#if defined(JK_HOPPER_HOST)

using namespace hopper;

namespace {

// For products that memory bounds.
template <bool kTransposed>
using SmallLoop = Loop<Dense<64, kTransposed, 8, 64>, Dense<64, false, 5, 64>, true, 0, 2>;

}  // namespace

bool DenseOnHopper(const Device& device, const ProductJob& job) {
  if (!Suits(job.down, job.down.dense.dtype) || !Suits(job.across, job.down.dense.dtype))
    return false;
  const bool whole = job.inputs % kStep == 0;
  const int64_t large_tiles = job.UsualRowTiles(128) * CeilDiv(job.outputs, 256);
  if (job.UsualRows() <= 64 || 3 * large_tiles < Multiprocessors()) {
    return job.transposed ? Run<SmallLoop<true>>(device, job, whole)
                          : Run<SmallLoop<false>>(device, job, whole);
  }
  return job.transposed ? Run<LargeLoop<false, true>>(device, job, whole)
                        : Run<LargeLoop<false, false>>(device, job, whole);
}

bool TransposedQuantizedOnHopper(const Device& device, const ProductJob& job) {
  return Run<Loop<TransposedQuantized, Dense<128, false, 5, kGroupThreads>, true>>(device, job,
                                                                                   false);
}

bool OuterOnHopper(const Device& device, const OuterJob& job) {
  return Suits(job.down, job.down.dense.dtype) && Suits(job.across, job.down.dense.dtype) &&
         Run<LargeLoop<true, true>>(device, job, false);
}

#else

bool DenseOnHopper(const Device&, const ProductJob&) { return false; }
bool OuterOnHopper(const Device&, const OuterJob&) { return false; }

#endif

}  // namespace jk::gpu
