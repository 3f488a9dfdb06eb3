// blockDim.x threads share a row, and keep their vectors in registers between the two passes.
#include "common/sum_partials.h"
#include "gpu/activation.h"
#include "gpu/async_copy.h"
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "gpu/vector.h"
#include "ops/rms_norm/rms_norm.h"

namespace jk {
namespace {

using namespace gpu;

// weight + offset, or 1 without a weight.
template <int N>
JK_DEVICE Floats<N> Gain(AnyFloats weight, float offset, int64_t i) {
  return weight ? Load<N>(weight, i) + Splat<N>(offset) : Splat<N>(1.0f);
}

constexpr int kMaxThreads = 512, kMaxForwardThreads = 2 * kMaxThreads;
constexpr int kPrefetchBytes = 1 << 20;  // Much further ahead, lines are evicted before their use.

// Which of a row's vectors a thread holds: `first`, and the others `stride` apart.
struct Vectors {
  int first, stride, count;

  JK_DEVICE static Vectors InTurn() { return {int(threadIdx.x), int(blockDim.x), INT32_MAX}; }
};

// How a thread holds its share of a row: kHeld vectors of N. With kTail a row may have more, which
// pass through one more slot, and are read again from the cache.
template <typename T, int N, int kHeld, bool kTail>
struct Share {
  using Type = T;
  using Slots = Packed<T, N>[kHeld + 1];
  static constexpr int kVector = N, kSlots = kHeld;
  static constexpr bool kHasTail = kTail;

  Vectors own;

  template <typename Body>
  JK_DEVICE void ForHeld(int64_t width, Body body) const {
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot) {
      const int column = (own.first + slot * own.stride) * N;
      if (slot < own.count && column < (kTail ? width : static_cast<int>(width)))
        body(column, slot);
    }
  }

  template <typename Body>
  JK_DEVICE void ForAll(int64_t width, Body body) const {
    ForHeld(width, body);
    if constexpr (kTail) {
      int64_t column = (own.first + kHeld * own.stride) * N;
#pragma unroll 1
      for (; column < width; column += own.stride * N) body(column, kHeld);
    }
  }

  // Also prefetches the row that starts `ahead` elements later, unless that is 0.
  JK_DEVICE void Read(const T* row, int64_t width, int64_t ahead, Slots& slots) const {
    ForHeld(width, [&](int column, int slot) {
      slots[slot] = LoadPacked<N>(row + column);
      if (ahead) Prefetch(row + ahead + column);
    });
  }
};

// A forward pass must give the same bits whether a thread holds one, two or four vectors. So a
// row's squares are the leaves of a binary tree, in which leaf l is vector l / 4 of quarter l % 4,
// and each thread has neighbouring leaves.
struct Leaves {
  int quarter, held;  // in vectors

  JK_DEVICE Vectors Own() const {
    const int leaf = threadIdx.x * held;
    return {leaf % 4 * quarter + leaf / 4, quarter, held};
  }
};

// The rest of that tree. Adding zeros changes nothing.
JK_DEVICE float SumOverRow(float value) {
  __shared__ float partials[kMaxForwardThreads / kWarpSize];
  value = WarpReduce(value, Plus{}, blockDim.x);
  if (blockDim.x <= kWarpSize) return value;
  const int warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  float* row = partials + threadIdx.y * warps;
  if (lane == 0) row[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return WarpReduce(lane < warps ? row[lane] : 0.0f, Plus{});
}

// Whether a second array is added before the norm or after it. A gate goes as one added after.
enum class Add { kNothing, kBefore, kAfter };

template <typename S, Add kAdd>
__global__ void __launch_bounds__(kMaxForwardThreads)
    ForwardKernel(const RmsNormArgs args, Leaves leaves, int lead) {
  using T = typename S::Type;
  constexpr int N = S::kVector;
  constexpr bool kResidual = kAdd == Add::kBefore, kAddend = kAdd == Add::kAfter;
  // These lie between the products of a decode step, and must not hold up their weights.
  if constexpr (!kResidual) AdmitNextKernel(), AwaitEarlierKernels();
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t start = row * args.width, width = row < args.rows ? args.width : 0;
  const T* x = static_cast<const T*>(args.x) + start;
  const T* residual = kResidual ? static_cast<const T*>(args.residual) + start : nullptr;
  const T* addend =
      kAddend ? static_cast<const T*>(args.gate ? args.gate : args.addend) + start : nullptr;
  T* total = kResidual ? static_cast<T*>(args.total) + start : nullptr;

  const S share{S::kHasTail ? Vectors::InTurn() : leaves.Own()};
  typename S::Slots held, added;
  const int64_t ahead = row + lead < args.rows ? lead * args.width : 0;
  share.Read(x, width, ahead, held);
  if constexpr (kAdd != Add::kNothing) share.Read(kAddend ? addend : residual, width, ahead, added);
  float squares[4] = {};
  share.ForAll(width, [&](int64_t column, int slot) {
    if (slot == S::kSlots) held[slot] = LoadPacked<N>(x + column);
    if constexpr (kResidual) {
      if (slot == S::kSlots) added[slot] = LoadPacked<N>(residual + column);
      held[slot] = Pack<T>(Unpack(held[slot]) + Unpack(added[slot]));
      StorePacked(total + column, held[slot]);
    }
    const float own = Dot(Unpack(held[slot]), Unpack(held[slot]));
    squares[slot] = slot == S::kSlots ? squares[slot] + own : own;
  });
  const float sum = SumOverRow((squares[0] + squares[1]) + (squares[2] + squares[3]));
  const float r = rsqrtf(FastDivide(sum, args.width) + args.eps);
  share.ForAll(width, [&](int64_t column, int slot) {
    if (slot == S::kSlots) held[slot] = LoadPacked<N>((kResidual ? total : x) + column);
    Floats<N> y = Unpack(held[slot]) * r * Gain<N>(args.weight, args.weight_offset, column);
    if constexpr (kAddend) {
      const Floats<N> other = slot == S::kSlots ? Load<N>(addend + column) : Unpack(added[slot]);
      y = args.gate ? Activate(PlainSwiglu{}, other, y) : y + other;
    }
    Store(static_cast<T*>(args.y) + start + column, y);
  });
}

// Each row of threads walks the matrix with a fixed stride, and owns one row of partial sums.
template <typename S, bool kGated>
__global__ void __launch_bounds__(kMaxThreads) BackwardKernel(const RmsNormBackwardArgs args) {
  using T = typename S::Type;
  constexpr int N = S::kVector, kTail = S::kSlots;
  const int64_t first = int64_t{blockIdx.x} * blockDim.y, stride = int64_t{gridDim.x} * blockDim.y;
  float* partial = args.weight_grad ? args.partials + (first + threadIdx.y) * args.width : nullptr;
  const float per_element = FastDivide(1.0f, args.width);
  const S share{Vectors::InTurn()};
  Floats<N> sums[kTail + 1] = {}, gains[kTail + 1] = {};
  share.ForAll(args.width, [&](int64_t column, int slot) {
    if (slot < kTail) gains[slot] = Gain<N>(args.weight, args.weight_offset, column);
    if (slot == kTail && partial) Store(partial + column, sums[slot]);
  });

  for (int64_t base = first; base < args.rows; base += stride) {
    const int64_t row = base + threadIdx.y;
    const int64_t start = row * args.width, width = row < args.rows ? args.width : 0;
    const int64_t ahead = row + stride < args.rows ? stride * args.width : 0;
    const T* x = static_cast<const T*>(args.x) + start;
    const T* y_grad = static_cast<const T*>(args.y_grad) + start;
    const T* total_grad =
        !kGated && args.total_grad ? static_cast<const T*>(args.total_grad) + start : nullptr;
    const T* gate = kGated ? static_cast<const T*>(args.gate) + start : nullptr;
    typename S::Slots xs = {}, grads = {}, added = {};
    share.Read(x, width, ahead, xs);
    share.Read(y_grad, width, ahead, grads);
    if (kGated || total_grad) share.Read(kGated ? gate : total_grad, width, ahead, added);
    const auto normed_grad = [&](int slot) {
      const Floats<N> grad = Unpack(grads[slot]);
      return kGated ? Activate(PlainSwiglu{}, Unpack(added[slot]), grad) : grad;
    };
    const auto g = [&](int64_t column, int slot) {
      if (slot == kTail) {
        xs[slot] = LoadPacked<N>(x + column), grads[slot] = LoadPacked<N>(y_grad + column);
        gains[slot] = Gain<N>(args.weight, args.weight_offset, column);
        if (kGated) added[slot] = LoadPacked<N>(gate + column);
      }
      return normed_grad(slot) * gains[slot];
    };

    Floats<2> dots = {};  // x with x, and x with g
    share.ForAll(width, [&](int64_t column, int slot) {
      const Floats<N> scaled = g(column, slot), v = Unpack(xs[slot]);
      dots[0] += Dot(v, v), dots[1] += Dot(v, scaled);
    });
    dots = RowReduce(dots, Plus{}) * per_element;
    const float r = rsqrtf(dots[0] + args.eps), mean = dots[1] * r;
    share.ForAll(width, [&](int64_t column, int slot) {
      const Floats<N> scaled = g(column, slot), n = Unpack(xs[slot]) * r;
      Floats<N> grad = (scaled + n * -mean) * r;
      if (total_grad) {
        grad = grad + (slot == kTail ? Load<N>(total_grad + column) : Unpack(added[slot]));
      }
      Store(static_cast<T*>(args.x_grad) + start + column, grad);
      if constexpr (kGated) {
        Floats<N> z = Unpack(added[slot]), normed = n * gains[slot];
        ActivateBackward(PlainSwiglu{}, z, normed, Unpack(grads[slot]));
        Store(static_cast<T*>(args.gate_grad) + start + column, z);
      }
      if (slot == kTail && partial) sums[slot] = Load<N>(partial + column);
      sums[slot] = sums[slot] + normed_grad(slot) * n;
      if (slot == kTail && partial) Store(partial + column, sums[slot]);
    });
  }
  if (!partial) return;
  share.ForHeld(args.width, [&](int column, int slot) { Store(partial + column, sums[slot]); });
}

// The fewest threads, up to kMaxThreads, that a row of a block can have.
int RowThreads(int64_t wanted) {
  const int threads = Min<int64_t>(wanted, kMaxThreads);
  return threads <= kWarpSize ? NextPowerOfTwo(threads) : CeilDiv(threads, kWarpSize) * kWarpSize;
}

dim3 BlockOf(int threads, int64_t most_rows) {
  const int fewest = Max(kWarpSize / threads, 1);  // A block is whole warps.
  return dim3(threads, Max<int64_t>(Min<int64_t>(128 / threads, most_rows) / fewest, 1) * fewest);
}

// A few rows wait only for latency, which is least with the most threads.
bool AreFew(const NormShape& shape) { return shape.rows < Multiprocessors(); }

// Calls visit(Share{}) with the widest vectors that the rows allow. `fits` says whether their
// threads can hold them whole.
template <int kHeld, typename Visitor>
void VisitShare(DType dtype, bool wide, bool fits, Visitor visit) {
  VisitFloat(dtype, [&](auto type) {
    using T = decltype(type);
    if (!wide) return visit(Share<T, 1, 1, true>{});
    fits ? visit(Share<T, 8, kHeld, false>{}) : visit(Share<T, 8, 2, true>{});
  });
}

template <Add kAdd>
void LaunchForward(const Device& device, const RmsNormArgs& args) {
  // With a second array, a thread holds half as many vectors of each.
  constexpr int kHeld = kAdd == Add::kNothing ? 4 : 2;
  const int lead = kPrefetchBytes / Max<int64_t>(args.width * SizeOf(args.dtype), 1);
  const bool wide = args.width % 8 == 0 && Aligned(args.x, args.residual, args.y, args.total,
                                                   args.addend, args.gate, args.weight.data);
  const int64_t vectors = args.width / (wide ? 8 : 1);
  Leaves leaves{RowThreads(CeilDiv(vectors, 4)), 4};
  const bool fits = wide && vectors <= 4 * leaves.quarter;
  if (fits) leaves.held = !AreFew(args) ? kHeld : 4 * leaves.quarter <= kMaxThreads ? 1 : 2;
  const dim3 block = BlockOf(4 * leaves.quarter / leaves.held, args.rows);
  VisitShare<kHeld>(args.dtype, wide, fits, [&](auto share) {
    const auto kernel = ForwardKernel<decltype(share), kAdd>;
    const LaunchShape shape{Blocks(args.rows, block.y), block};
    if (kAdd != Add::kBefore) return LaunchEarly(kernel, shape, device, args, leaves, lead);
    Launch(kernel, shape, device, args, leaves, lead);
  });
}

}  // namespace

void RmsNorm(const Device& device, const RmsNormArgs& args) {
  if (args.residual) return LaunchForward<Add::kBefore>(device, args);
  if (args.addend || args.gate) return LaunchForward<Add::kAfter>(device, args);
  LaunchForward<Add::kNothing>(device, args);
}

void RmsNormBackward(const Device& device, const RmsNormBackwardArgs& args) {
  const bool wide =
      args.width % 8 == 0 && Aligned(args.x, args.y_grad, args.total_grad, args.x_grad,
                                     args.partials, args.gate, args.gate_grad, args.weight.data);
  const int64_t vectors = args.width / (wide ? 8 : 1);
  const dim3 block = BlockOf(RowThreads(CeilDiv(vectors, AreFew(args) ? 1 : 2)),
                             args.weight_grad ? args.partial_rows : args.rows);
  VisitShare<2>(args.dtype, wide, vectors <= 2 * block.x, [&](auto share) {
    static_assert(kWarpSize * decltype(share)::kSlots * decltype(share)::kVector <=
                  kNormWarpColumns);
    const auto kernel =
        args.gate ? BackwardKernel<decltype(share), true> : BackwardKernel<decltype(share), false>;
    int64_t blocks =
        Min<int64_t>(Blocks(args.rows, block.y), ResidentBlocks(kernel, block.x * block.y));
    if (args.weight_grad) {
      Require(args.partial_rows >= block.y, "partials has too few rows");
      blocks = Min<int64_t>(blocks, args.partial_rows / block.y);
    }
    Launch(kernel, {dim3(blocks), block}, device, args);
    if (!args.weight_grad) return;
    SumPartials(device, args.partials, blocks * block.y, args.width, args.width, args.weight_grad);
  });
}

}  // namespace jk
