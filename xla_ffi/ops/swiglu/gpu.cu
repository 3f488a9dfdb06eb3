#include "gpu/activation.h"
#include "gpu/index.h"
#include "ops/swiglu/swiglu.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kMaxThreads = 1024;

// A thread takes one vector. A row takes `pieces` blocks, or a block blockDim.y short rows.
template <typename T, int N, typename A, bool kBackward>
__global__ void __launch_bounds__(kMaxThreads)
    SwigluKernel(const SwigluArgs args, Divisor pieces, const A activation) {
  const uint32_t row_block = pieces.Quotient(blockIdx.x);
  const int64_t row = int64_t{row_block} * blockDim.y + threadIdx.y;
  const int64_t piece = blockIdx.x - row_block * pieces.value;
  const int64_t column = (piece * blockDim.x + threadIdx.x) * N;
  if (row >= args.rows || column >= args.width) return;
  const int64_t in = row * args.stride + column, out = row * args.width + column;

  Floats<N> gate = Load<N>(static_cast<const T*>(args.gate) + in);
  Floats<N> up = Load<N>(static_cast<const T*>(args.up) + in);
  if constexpr (kBackward) {
    ActivateBackward(activation, gate, up, Load<N>(static_cast<const T*>(args.y_grad) + out));
    Store(static_cast<T*>(args.gate_grad) + in, gate);
    Store(static_cast<T*>(args.up_grad) + in, up);
  } else {
    Store(static_cast<T*>(args.y) + out, Activate(activation, gate, up));
  }
}

template <typename T, int N, typename A>
void LaunchSwiglu(const Device& device, const A& activation, const SwigluArgs& args) {
  const int64_t vectors = args.width / N;
  // Large blocks get the most bandwidth, but a small call needs many to reach every multiprocessor.
  const int size = args.rows * vectors >= (1 << 22) ? kMaxThreads : 256;
  const int threads = NextPowerOfTwo(Min<int64_t>(vectors, size));
  const dim3 block(threads, size / threads);
  const unsigned pieces = Blocks(vectors, threads);
  Launch(args.y_grad ? SwigluKernel<T, N, A, true> : SwigluKernel<T, N, A, false>,
         {Blocks(CeilDiv(args.rows, block.y) * pieces, 1), block}, device, args, Divisor(pieces),
         activation);
}

}  // namespace

void Swiglu(const Device& device, const Activation& activation, const SwigluArgs& args) {
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kWide = 16 / sizeof(T);
    const bool wide = args.width % kWide == 0 && Aligned(args.gate, args.up, args.y, args.y_grad,
                                                         args.gate_grad, args.up_grad);
    VisitActivation(activation, [&](auto chosen) {
      wide ? LaunchSwiglu<T, kWide>(device, chosen, args)
           : LaunchSwiglu<T, 1>(device, chosen, args);
    });
  });
}

}  // namespace jk
