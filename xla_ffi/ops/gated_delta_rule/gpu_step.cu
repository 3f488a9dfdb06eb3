// One token. A block holds some columns of a state in registers, so that it reads and writes each
// element once.
#include "ops/gated_delta_rule/gpu.h"

namespace jk::gpu::delta {
namespace {

constexpr int kColumnThreads = 32, kRowThreads = 8, kRows = kDim / kRowThreads;
constexpr int kStepThreads = kColumnThreads * kRowThreads;
static_assert(kStepThreads == 2 * kDim);

template <int N>
__global__ void __launch_bounds__(kStepThreads, 2) StepKernel(const DeltaArgs args) {
  __shared__ float heads[2][kDim], products[kRowThreads][3];
  __shared__ Packed<float, N> reads[2][kRowThreads][kColumnThreads];
  AdmitNextKernel();
  const Span span = FindSpan(args.sequences, blockIdx.x);
  const int head = blockIdx.y, own = threadIdx.x % kColumnThreads,
            group = threadIdx.x / kColumnThreads;
  const int column = (blockIdx.z * kColumnThreads + own) * N;
  const bool has_column = column < args.value_dim;
  AwaitEarlierKernels();
  if (!span.Runs()) {
    for (int i = group; has_column && i < span.tokens * N; i += kRowThreads)
      StoreElement(args.out, args.dtype, args.OutAt(span.first + i / N, head) + column + i % N,
                   span.Filler());
    return;
  }
  if (span.tokens != 1) return;

  const int first_row = group * kRows, rows = has_column ? args.key_dim - first_row : 0;
  const int64_t at = args.StateAt(span, head) + int64_t{first_row} * args.value_dim + column;
  Floats<N> state[kRows] = {}, v = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (i < rows && args.initial && span.Continues())
      state[i] = Load<N>(args.initial + at + i * args.value_dim);
  }
  const int d = threadIdx.x % kDim, is_key = threadIdx.x / kDim;
  const AnyFloats source{is_key ? args.k : args.q, args.dtype};
  const float element =
      d < args.key_dim ? source[args.KeyAt(span.first, head / args.Group()) + d] : 0;
#pragma unroll
  for (int i = 0; has_column && i < N; ++i)
    v[i] = AnyFloats{args.v, args.dtype}[args.ValueAt(span.first, head) + column + i];
  const Gates gates = args.GatesAt(span.first, head);
  heads[is_key][d] = element;
  __syncthreads();

  Floats<N> by_query = {}, by_key = {};
  float qq = 0, kk = 0, qk = 0;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float q = heads[0][first_row + i], k = heads[1][first_row + i];
    by_query = by_query + state[i] * q, by_key = by_key + state[i] * k;
    qq += q * q, kk += k * k, qk += q * k;
  }
  reads[0][group][own] = Pack<float>(by_query), reads[1][group][own] = Pack<float>(by_key);
  if (own == 0) products[group][0] = qq, products[group][1] = kk, products[group][2] = qk;
  __syncthreads();

  by_query = by_key = Splat<N>(0), qq = kk = qk = 0;
#pragma unroll
  for (int i = 0; i < kRowThreads; ++i) {
    by_query = by_query + Unpack(reads[0][i][own]), by_key = by_key + Unpack(reads[1][i][own]);
    qq += products[i][0], kk += products[i][1], qk += products[i][2];
  }
  const float q_factor = args.scale * (args.normalizes ? rsqrtf(qq + kDeltaNormEpsilon) : 1);
  const float k_factor = args.normalizes ? rsqrtf(kk + kDeltaNormEpsilon) : 1,
              decay = expf(gates.g);
  const Floats<N> step = (v + by_key * (-decay * k_factor)) * (gates.beta * k_factor);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (i < rows && args.final)
      Store(args.final + at + i * args.value_dim,
            state[i] * decay + step * heads[1][first_row + i]);
  }
  const Floats<N> out = (by_query * decay + step * qk) * q_factor;
#pragma unroll
  for (int i = 0; has_column && group == 0 && i < N; ++i)
    StoreElement(args.out, args.dtype, args.OutAt(span.first, head) + column + i, out[i]);
}

}  // namespace

void Step(const Device& device, const DeltaArgs& args) {
  const bool wide = args.value_dim % 4 == 0 && Aligned(args.initial, args.final);
  const dim3 grid(args.sequences.Spans(), args.value_heads,
                  Blocks(args.value_dim, kColumnThreads * (wide ? 4 : 1)));
  LaunchEarly(wide ? StepKernel<4> : StepKernel<1>, {grid, kStepThreads}, device, args);
}

}  // namespace jk::gpu::delta
