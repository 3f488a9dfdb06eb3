// A thread walks some tokens for a few adjacent channels, with their last inputs in registers.
#include "common/sum_partials.h"
#include "gpu/activation.h"
#include "gpu/async_copy.h"
#include "gpu/index.h"
#include "gpu/sequences.h"
#include "gpu/vector.h"
#include "ops/causal_conv1d/causal_conv1d.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kThreads = 128, kForwardTokens = 32;
constexpr int kUsualTaps = 4;  // Up to so many leave registers for several channels.
constexpr int kLoads = 8;      // tokens that a thread asks for at once
constexpr int kBackwardLoads = 12;
constexpr int kLead = 12;  // Where tokens are taken singly, they are sent for so far ahead.
static_assert(kForwardTokens >= kMaxConvTaps, "only a span's first part may read its state");

template <int N, int kTaps>
struct Filter {
  Floats<N> weights[kTaps] = {}, inputs[kTaps] = {}, bias = {};  // by distance

  JK_DEVICE Filter(const ConvShape& shape, int64_t channel) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (N > 1 && shape.taps == kTaps) {
        const Floats<kTaps> all = Load<kTaps>(shape.weight, (channel + i) * kTaps);
#pragma unroll
        for (int d = 0; d < kTaps; ++d) weights[d][i] = all[kTaps - 1 - d];
      } else {
#pragma unroll
        for (int d = 0; d < kTaps; ++d) {
          if (d < shape.taps) weights[d][i] = shape.Weight(channel + i, d);
        }
      }
    }
    if (shape.bias) bias = Load<N>(shape.bias, channel);
  }

  JK_DEVICE void Take(const Floats<N>& x, bool restarts) {
#pragma unroll
    for (int d = kTaps - 1; d > 0; --d) inputs[d] = inputs[d - 1];
    inputs[0] = x;
    if (!restarts) return;
#pragma unroll
    for (int d = 1; d < kTaps; ++d) inputs[d] = Splat<N>(0);
  }

  JK_DEVICE Floats<N> Sum(int taps) const {
    Floats<N> sum = bias;
#pragma unroll
    for (int d = 0; d < kTaps; ++d) {
      if (d < taps) sum = sum + weights[d] * inputs[d];
    }
    return sum;
  }
};

// Among `count` tokens of a span. Most stretches have none, and can do without any tests.
JK_DEVICE bool HasRestart(const Sequences& sequences, const Span& span, int first, int count) {
  bool found = false;
#pragma unroll
  for (int i = 0; sequences.segments && i < count; ++i)
    found |= sequences.Restarts(span, first + i);
  return found;
}

template <typename T, int N, int kTaps>
__global__ void __launch_bounds__(kThreads) ForwardKernel(const ConvArgs args, Divisor bands) {
  AdmitNextKernel();
  const uint32_t number = bands.Quotient(blockIdx.x);
  const int channel = ((blockIdx.x - number * bands.value) * kThreads + threadIdx.x) * N;
  const auto [span, begin, end] = FindPart<kForwardTokens>(args.sequences, number);
  Filter<N, kTaps> filter(args, channel < args.channels ? channel : 0);
  AwaitEarlierKernels();
  if (channel >= args.channels || begin >= end) return;
  const int64_t stride = args.channels;
  const T* x = static_cast<const T*>(args.x) + span.first * stride + channel;
  T* y = static_cast<T*>(args.y) + span.first * stride + channel;
  if (!span.Runs()) {
    for (int t = begin; t < end; ++t) Store(y + t * stride, Splat<N>(span.Filler()));
    return;
  }

  // The state holds the tokens before the first.
  const int64_t state_end = (span.state + int64_t{1}) * (args.taps - 1);
  T* const states = static_cast<T*>(args.states);
  Packed<T, N> before[kTaps] = {};
#pragma unroll
  for (int d = 1; d < kTaps; ++d) {
    if (d >= args.taps || (begin == 0 && !(states && span.Continues()))) continue;
    before[d] = LoadPacked<N>(begin ? x + (begin - d) * stride
                                    : states + (state_end - d) * stride + channel);
  }
#pragma unroll
  for (int d = kTaps - 1; d > 0; --d)
    filter.Take(Unpack(before[d]), args.sequences.Restarts(span, begin - d));

  const auto take = [&](int t, Packed<T, N> input, bool restarts, int taps) {
    filter.Take(Unpack(input), restarts);
    const Floats<N> z = filter.Sum(taps);
    Store(y + t * stride, args.has_silu ? Activate(PlainSwiglu{}, z, Splat<N>(1)) : z);
  };
#pragma unroll 1
  for (int first = begin; first < end;) {
    if (args.taps < kTaps || first + kLoads > end ||
        HasRestart(args.sequences, span, first, kLoads)) {
      take(first, LoadPacked<N>(x + first * stride), args.sequences.Restarts(span, first),
           args.taps);
      if (first + kLoads < end) Prefetch(x + (first + kLoads) * stride);
      ++first;
      continue;
    }
    Packed<T, N> loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) loaded[i] = LoadPacked<N>(x + (first + i) * stride);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) take(first + i, loaded[i], false, kTaps);
    first += kLoads;
  }

  if (!states || begin > 0) return;
#pragma unroll
  for (int d = 1; d < kTaps; ++d) {
    if (d >= args.taps) break;
    const Floats<N> input =
        end == span.tokens ? filter.inputs[d - 1] : Load<N>(x + (span.tokens - d) * stride);
    Store(states + (state_end - d) * stride + channel, input);
  }
}

// An input's gradient needs the tokens after it, and their sums need those before them. So a thread
// walks a little beyond both ends of its own.
template <typename T, int N, int kTaps>
__global__ void __launch_bounds__(kThreads)
    BackwardKernel(const ConvBackwardArgs args, Divisor bands, Divisor row_parts) {
  const uint32_t part = bands.Quotient(blockIdx.x), row = row_parts.Quotient(part);
  const int channel = ((blockIdx.x - part * bands.value) * kThreads + threadIdx.x) * N;
  if (channel >= args.channels) return;
  const Span span = args.sequences.At(row, false);
  const int begin = (part - row * row_parts.value) * kConvGradientTokens;
  const int end = Min(begin + kConvGradientTokens, span.tokens), last = end + kTaps - 1;
  const int64_t stride = args.channels, start = span.first * stride + channel;

  Filter<N, kTaps> filter(args, channel);
  Floats<N> x_grads[kTaps] = {}, weight_grads[kTaps] = {}, bias_grad = {};
  int reach = 0;  // the tokens of this segment that the filter covers
  const T *x = static_cast<const T*>(args.x) + start,
          *y_grad = static_cast<const T*>(args.y_grad) + start;
  // If `is_inner`, the token and the kTaps − 1 before it are the thread's own, in one segment.
  const auto take = [&](int t, Packed<T, N> input, Packed<T, N> given, auto is_inner) {
    const bool restarts = !is_inner && t < span.tokens && args.sequences.Restarts(span, t);
    filter.Take(Unpack(input), restarts);
    reach = is_inner ? kTaps : t >= span.tokens ? 0 : restarts ? 1 : Min(reach + 1, args.taps);
    Floats<N> z_grad = Unpack(given);
    if (args.has_silu) {
      Floats<N> z = filter.Sum(is_inner ? kTaps : args.taps), one = Splat<N>(1);
      ActivateBackward(PlainSwiglu{}, z, one, z_grad);
      z_grad = z;
    }
#pragma unroll
    for (int d = kTaps - 1; d >= 0; --d) {
      x_grads[d] = d ? x_grads[d - 1] : Splat<N>(0);
      if (d < reach) x_grads[d] = x_grads[d] + z_grad * filter.weights[d];
    }
    if (is_inner || InRange(t - begin, end - begin)) {
      bias_grad = bias_grad + z_grad;
#pragma unroll
      for (int d = 0; d < kTaps; ++d) weight_grads[d] = weight_grads[d] + z_grad * filter.inputs[d];
    }
    if (const int done = t - (kTaps - 1); is_inner || InRange(done - begin, end - begin))
      Store(static_cast<T*>(args.x_grad) + start + done * stride, x_grads[kTaps - 1]);
  };
  const auto send_for = [&](int t) {
    if (t < Min(last, span.tokens)) Prefetch(x + t * stride), Prefetch(y_grad + t * stride);
  };
  int first = Max(begin - (kTaps - 1), 0);
#pragma unroll 1
  for (int i = 1; i < kLead; ++i) send_for(first + i);
#pragma unroll 1
  while (first < last) {
    if (reach < kTaps || first < begin + kTaps - 1 || first + kBackwardLoads > end ||
        HasRestart(args.sequences, span, first, kBackwardLoads)) {
      const Packed<T, N> zeros = {};
      const bool exists = first < span.tokens;
      send_for(first + kLead);
      take(first, exists ? LoadPacked<N>(x + first * stride) : zeros,
           exists && first >= begin ? LoadPacked<N>(y_grad + first * stride) : zeros,
           std::false_type{});
      ++first;
      continue;
    }
    Packed<T, N> xs[kBackwardLoads], y_grads[kBackwardLoads];
#pragma unroll
    for (int i = 0; i < kBackwardLoads; ++i) {
      xs[i] = LoadPacked<N>(x + (first + i) * stride),
      y_grads[i] = LoadPacked<N>(y_grad + (first + i) * stride);
    }
#pragma unroll
    for (int i = 0; i < kBackwardLoads; ++i) take(first + i, xs[i], y_grads[i], std::true_type{});
    first += kBackwardLoads;
  }

  float* partial = args.partials + part * stride * (args.taps + 1);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    float* taps = partial + int64_t{channel + i} * args.taps;
    if (N > 1 && args.taps == kTaps) {
      Floats<kTaps> all;
#pragma unroll
      for (int d = 0; d < kTaps; ++d) all[kTaps - 1 - d] = weight_grads[d][i];
      Store(taps, all);
    } else {
#pragma unroll
      for (int d = 0; d < kTaps; ++d) {
        if (d < args.taps) taps[args.taps - 1 - d] = weight_grads[d][i];
      }
    }
  }
  Store(partial + stride * args.taps + channel, bias_grad);
}

template <typename... Pointers>
bool TakesVectors(const ConvShape& shape, int size, Pointers... pointers) {
  return shape.taps <= kUsualTaps && shape.channels % size == 0 &&
         Aligned(shape.x, shape.weight.data, shape.bias.data, pointers...);
}

}  // namespace

void CausalConv(const Device& device, const ConvArgs& args) {
  if (args.channels == 0) return;
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int N = 4;
    const bool wide = TakesVectors(args, N, args.y, args.states);
    const unsigned bands = Blocks(args.channels, kThreads * (wide ? N : 1));
    LaunchEarly(wide ? ForwardKernel<T, N, kUsualTaps> : ForwardKernel<T, 1, kMaxConvTaps>,
                {Blocks(PartNumbers(args.sequences, kForwardTokens) * bands, 1), kThreads}, device,
                args, Divisor(bands));
  });
}

void CausalConvBackward(const Device& device, const ConvBackwardArgs& args) {
  if (args.channels == 0) return;
  const int row_parts = CeilDiv(args.sequences.tokens, kConvGradientTokens);
  const int64_t parts = int64_t{args.sequences.count} * row_parts;
  Require(args.partial_rows >= parts, "partials has too few rows");
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int N = 4;
    const bool wide = TakesVectors(args, N, args.y_grad, args.x_grad, args.partials);
    const unsigned bands = Blocks(args.channels, kThreads * (wide ? N : 1));
    Launch(wide ? BackwardKernel<T, N, kUsualTaps> : BackwardKernel<T, 1, kMaxConvTaps>,
           {Blocks(parts * bands, 1), kThreads}, device, args, Divisor(bands),
           Divisor(Max(row_parts, 1)));
  });
  const int64_t weights = int64_t{args.channels} * args.taps, stride = weights + args.channels;
  SumPartials(device, args.partials, parts, stride, weights, args.weight_grad);
  if (args.bias_grad)
    SumPartials(device, args.partials + weights, parts, stride, args.channels, args.bias_grad);
}

}  // namespace jk
