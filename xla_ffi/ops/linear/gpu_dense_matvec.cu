// Dense weights times one token. A thread meets a piece of x with that piece of several rows, all
// of which it asks for at once: most blocks make one trip to memory, in whole cache lines.
#include "gpu/read_once.h"
#include "ops/linear/gpu.h"

namespace jk::gpu {
namespace {

constexpr int kMaxThreads = 256, kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kChunks = 2, kRows = 4, kHalf = kRows / 2;  // of a thread

// A small product is all latency, and at its end each jump over another case's code adds to that.
bool IsUsual(const LinearArgs& args) {
  return args.x.dtype == DType::kBFloat16 && args.dense.dtype == DType::kBFloat16 &&
         args.y_dtype == DType::kBFloat16 && !args.bias &&
         args.activation.kind != Activation::Kind::kGeneral;
}

// This changes nothing in such a call, but tells the compiler. Were it told the norm's type too,
// ptxas would move the weights' loads behind AwaitEarlierKernels.
JK_DEVICE LinearArgs AsUsual(LinearArgs args) {
  args.y_dtype = DType::kBFloat16, args.bias = {};
  args.activation.kind = args.activation ? Activation::Kind::kPlainSwiglu : Activation::Kind::kNone;
  return args;
}

// The blockDim.x threads with one threadIdx.y share kRows rows: two halves that adjoin, or with
// an activation, the gates and their partners.
template <typename T, typename W, bool kUsual = false>
__global__ void __launch_bounds__(kMaxThreads, sizeof(W) == 2 ? 3 : 2)
    DenseMatvecKernel(const LinearArgs given) {
  AdmitNextKernel();
  const LinearArgs args = kUsual ? AsUsual(given) : given;
  const uint32_t outputs = args.Outputs(), own_outputs = args.activation ? kHalf : kRows;
  const uint32_t first = (blockIdx.x * blockDim.y + threadIdx.y) * own_outputs;
  const uint32_t second = first + (args.activation ? outputs : kHalf), last = args.rows - 1;
  const uint32_t chunks = static_cast<uint32_t>(args.width) / kChunk;

  float sums[kRows] = {}, squares = 0;
  Results<1> result(args, 0, 0, false);
#pragma unroll 1
  for (uint32_t start = 0; start < chunks; start += kChunks * blockDim.x) {
    const auto chunk = [&](int c) { return start + c * blockDim.x + threadIdx.x; };
    Packed<W, kChunk> weights[kChunks][kRows];
#pragma unroll
    for (int i = 0; i < kChunks * kRows; ++i) {
      const int c = i % kChunks, r = i / kChunks;
      const uint32_t row = Min((r < kHalf ? first : second) + r % kHalf, last);
      const uint64_t offset = uint64_t{row * chunks + Min(chunk(c), chunks - 1)} * kChunk;
      weights[c][r] = LoadReadOnce<kChunk>(static_cast<const W*>(args.dense.data) + offset);
    }
    if (start == 0) {
      PrefetchNorm(args);
      AwaitEarlierKernels();
      result = {args, 0, first + threadIdx.x, threadIdx.x < own_outputs};
    }
    InputChunk<T> inputs[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) inputs[c].Read(args, Min(chunk(c), chunks - 1));
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (chunk(c) >= chunks) break;
      const Floats<kChunk> x = inputs[c].Weighted(args, squares);
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[r] += Dot(Unpack(weights[c][r]), x);
    }
  }

  __shared__ float all_partials[kMaxWarps][kRows + 1];
  const int warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const auto partials = all_partials + threadIdx.y * warps;
  const float partial = ScatterSums(sums);
  if (lane % (kWarpSize / kRows) == 0) {
    partials[threadIdx.x / kWarpSize][lane / (kWarpSize / kRows)] = partial;
  }
  if (args.norm) squares = WarpReduce(squares, Plus{});
  if (lane == 0) partials[threadIdx.x / kWarpSize][kRows] = squares;
  __syncthreads();
  if (!result) return;
  Totals<1> totals = {};
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    if (warp >= warps) break;
    totals.products[0] += partials[warp][threadIdx.x];
    totals.partners[0] += partials[warp][threadIdx.x | kHalf];
    totals.squares += partials[warp][kRows];
  }
  result.Finish(args, totals);
}

}  // namespace

void DenseMatvec(const Device& device, const LinearArgs& args) {
  const int64_t pieces = CeilDiv(args.width, kChunk * kChunks);
  const int threads = CeilDiv(CeilDiv(pieces, CeilDiv(pieces, kMaxThreads)), kWarpSize) * kWarpSize;
  const dim3 block(threads, Max(128 / threads, 1));
  const auto launch = [&](auto kernel) {
    LaunchEarly(kernel, {Blocks(args.rows, kRows * block.y), block}, device, args);
  };
  if (IsUsual(args)) return launch(DenseMatvecKernel<BFloat16, BFloat16, true>);
  VisitFloat(args.x.dtype, [&](auto x_type) {
    VisitFloat(args.dense.dtype, [&](auto weight_type) {
      launch(DenseMatvecKernel<decltype(x_type), decltype(weight_type)>);
    });
  });
}

}  // namespace jk::gpu
