// A thread takes a few adjacent columns of one token, and asks for several of its rows at once.
#include "gpu/strip.h"
#include "gpu/vector.h"
#include "ops/combine/combine.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kThreads = 128, kLoads = 8;

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    CombineKernel(const CombineArgs args, const Rows y, Divisor pieces) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  const int64_t token = pieces.Quotient(blockIdx.x), end = (token + 1) * args.choices;
  const int column = ((blockIdx.x - token * pieces.value) * kThreads + threadIdx.x) * N;
  if (column >= args.width) return;
  const T* rows = static_cast<const T*>(args.rows.data) + column;
  Fetched<N> residual;
  if (args.residual) residual.Read(args.residual, token * args.width + column);
  Floats<N> sum = Splat<N>(0);
  for (int64_t first = token * args.choices; first < end; first += kLoads) {
    Packed<T, N> values[kLoads] = {};
    float weights[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t row = first + i;
      if (row >= end) break;
      if (args.Counts(row)) values[i] = LoadPacked<N>(rows + row * args.width);
      weights[i] = args.Counts(row) ? args.Weight(row) : args.InPlaceOf(row);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) sum = sum + Unpack(values[i]) * weights[i];
  }
  if (args.residual) sum = sum + residual.Convert(args.residual.dtype);
  y.Visit(token, column, [&](auto* data) { Store(data, sum); });
}

}  // namespace

void Combine(const Device& device, const CombineArgs& args) {
  const bool wide = args.width % 8 == 0 && Aligned(args.rows.data, args.residual.data, args.y);
  const unsigned pieces = Blocks(args.width, kThreads * (wide ? 8 : 1));
  VisitFloat(args.rows.dtype, [&](auto type) {
    using T = decltype(type);
    LaunchEarly(wide ? CombineKernel<T, 8> : CombineKernel<T, 1>,
                {Blocks(args.tokens * pieces, 1), kThreads}, device, args,
                Rows(args.y, args.dtype, args.width), Divisor(pieces));
  });
}

}  // namespace jk
