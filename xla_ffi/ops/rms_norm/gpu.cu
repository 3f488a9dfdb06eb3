// blockDim.x threads share a row. Each keeps its first kHeld vectors in registers between the two
// passes, and reads any others again, from the cache.
#include "common/sum_partials.h"
#include "gpu/index.h"
#include "gpu/norm.h"
#include "gpu/reduce.h"
#include "ops/rms_norm/rms_norm.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kHeld = 2, kMaxThreads = 512;

// Calls body(column, slot) for this thread's vectors. slot is kHeld for those that are not held.
template <int N, typename Body>
JK_DEVICE void ForColumns(int64_t width, Body body) {
#pragma unroll
  for (int slot = 0; slot < kHeld; ++slot) {
    const int column = (slot * blockDim.x + threadIdx.x) * N;
    if (column < width) body(column, slot);
  }
#pragma unroll 2
  for (int64_t column = (kHeld * blockDim.x + threadIdx.x) * N; column < width;
       column += blockDim.x * N) {
    body(column, kHeld);
  }
}

template <int N, typename T>
JK_DEVICE void LoadHeld(const T* row, int64_t width, Packed<T, N> (&held)[kHeld + 1]) {
#pragma unroll
  for (int slot = 0; slot < kHeld; ++slot) {
    const int column = (slot * blockDim.x + threadIdx.x) * N;
    if (column < width) held[slot] = LoadPacked<N>(row + column);
  }
}

template <typename T, int N, bool kResidual>
__global__ void __launch_bounds__(kMaxThreads) ForwardKernel(const RmsNormArgs args) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t start = row * args.width, width = row < args.rows ? args.width : 0;
  const T* x = static_cast<const T*>(args.x) + start;
  const T* residual = kResidual ? static_cast<const T*>(args.residual) + start : nullptr;
  T* total = kResidual ? static_cast<T*>(args.total) + start : nullptr;

  Packed<T, N> held[kHeld + 1], added[kHeld + 1];
  LoadHeld(x, width, held);
  if constexpr (kResidual) LoadHeld(residual, width, added);
  float squares = 0;
  ForColumns<N>(width, [&](int64_t column, int slot) {
    if (slot == kHeld) held[slot] = LoadPacked<N>(x + column);
    if constexpr (kResidual) {
      if (slot == kHeld) added[slot] = LoadPacked<N>(residual + column);
      held[slot] = Pack<T>(Unpack(held[slot]) + Unpack(added[slot]));
      StorePacked(total + column, held[slot]);
    }
    squares += Dot(Unpack(held[slot]), Unpack(held[slot]));
  });
  const float r = rsqrtf(FastDivide(RowReduce(squares, Plus{}), args.width) + args.eps);
  ForColumns<N>(width, [&](int64_t column, int slot) {
    if (slot == kHeld) held[slot] = LoadPacked<N>((kResidual ? total : x) + column);
    Store(static_cast<T*>(args.y) + start + column,
          Unpack(held[slot]) * r * Gain<N>(args.weight, args.weight_offset, column));
  });
}

// Each row of threads walks the matrix with a fixed stride, and owns one row of partial sums.
template <typename T, int N>
__global__ void __launch_bounds__(kMaxThreads) BackwardKernel(const RmsNormBackwardArgs args) {
  const int64_t first = int64_t{blockIdx.x} * blockDim.y, stride = int64_t{gridDim.x} * blockDim.y;
  float* partial = args.weight_grad ? args.partials + (first + threadIdx.y) * args.width : nullptr;
  Floats<N> sums[kHeld + 1] = {};
  if (partial) {
    ForColumns<N>(args.width, [&](int64_t column, int slot) {
      if (slot == kHeld) Store(partial + column, sums[slot]);
    });
  }

  for (int64_t base = first; base < args.rows; base += stride) {
    const int64_t row = base + threadIdx.y;
    const int64_t start = row * args.width, width = row < args.rows ? args.width : 0;
    const T* x = static_cast<const T*>(args.x) + start;
    const T* y_grad = static_cast<const T*>(args.y_grad) + start;
    Packed<T, N> xs[kHeld + 1], grads[kHeld + 1];
    LoadHeld(x, width, xs);
    LoadHeld(y_grad, width, grads);
    const auto g = [&](int64_t column, int slot) {
      if (slot == kHeld) xs[slot] = LoadPacked<N>(x + column);
      if (slot == kHeld) grads[slot] = LoadPacked<N>(y_grad + column);
      return Unpack(grads[slot]) * Gain<N>(args.weight, args.weight_offset, column);
    };

    float squares = 0, dot = 0;
    ForColumns<N>(width, [&](int64_t column, int slot) {
      const Floats<N> scaled = g(column, slot), v = Unpack(xs[slot]);
      squares += Dot(v, v), dot += Dot(v, scaled);
    });
    const float r = rsqrtf(FastDivide(RowReduce(squares, Plus{}), args.width) + args.eps);
    const float mean = FastDivide(RowReduce(dot, Plus{}) * r, args.width);
    ForColumns<N>(width, [&](int64_t column, int slot) {
      const Floats<N> scaled = g(column, slot), n = Unpack(xs[slot]) * r;
      Floats<N> grad = (scaled + n * -mean) * r;
      if (args.total_grad) {
        grad = grad + Load<N>(static_cast<const T*>(args.total_grad) + start + column);
      }
      Store(static_cast<T*>(args.x_grad) + start + column, grad);
      if (slot == kHeld && partial) sums[slot] = Load<N>(partial + column);
      sums[slot] = sums[slot] + Unpack(grads[slot]) * n;
      if (slot == kHeld && partial) Store(partial + column, sums[slot]);
    });
  }

  if (partial) {
    ForColumns<N>(args.width, [&](int64_t column, int slot) {
      if (slot < kHeld) Store(partial + column, sums[slot]);
    });
  }
}

dim3 BlockFor(int64_t vectors, int64_t max_rows) {
  const int wanted = Min<int64_t>(CeilDiv(vectors, kHeld), kMaxThreads);
  const int threads =
      wanted <= kWarpSize ? NextPowerOfTwo(wanted) : CeilDiv(wanted, kWarpSize) * kWarpSize;
  const int fewest = Max(kWarpSize / threads, 1);  // A block is whole warps.
  return dim3(threads, Max<int64_t>(Min<int64_t>(256 / threads, max_rows) / fewest, 1) * fewest);
}

// Calls launch(T{}, N) with the widest vectors that the rows allow.
template <typename Launcher>
void Dispatch(const NormShape& shape, bool aligned, Launcher launch) {
  VisitFloat(shape.dtype, [&](auto type) {
    if (aligned && Aligned(shape.weight.data) && shape.width % 8 == 0) {
      launch(type, std::integral_constant<int, 8>{});
    } else {
      launch(type, std::integral_constant<int, 1>{});
    }
  });
}

}  // namespace

void RmsNorm(const Device& device, const RmsNormArgs& args) {
  Dispatch(args, Aligned(args.x, args.residual, args.y, args.total), [&](auto type, auto n) {
    using T = decltype(type);
    constexpr int N = decltype(n)::value;
    const dim3 block = BlockFor(args.width / N, args.rows);
    Launch(args.residual ? ForwardKernel<T, N, true> : ForwardKernel<T, N, false>,
           {Blocks(args.rows, block.y), block}, device, args);
  });
}

void RmsNormBackward(const Device& device, const RmsNormBackwardArgs& args) {
  const bool aligned = Aligned(args.x, args.y_grad, args.total_grad, args.x_grad, args.partials);
  Dispatch(args, aligned, [&](auto type, auto n) {
    constexpr int N = decltype(n)::value;
    const dim3 block = BlockFor(args.width / N, args.weight_grad ? args.partial_rows : args.rows);
    int64_t blocks = Blocks(args.rows, block.y);
    if (args.weight_grad) {
      Require(args.partial_rows >= block.y, "partials has too few rows");
      const int resident = ResidentBlocks(BackwardKernel<decltype(type), N>, block.x * block.y);
      blocks = Min(blocks, Min<int64_t>(resident, args.partial_rows / block.y));
    }
    Launch(BackwardKernel<decltype(type), N>, {dim3(blocks), block}, device, args);
    if (args.weight_grad) {
      SumPartials(device, args.partials, blocks * block.y, args.width, args.width,
                  args.weight_grad);
    }
  });
}

}  // namespace jk
