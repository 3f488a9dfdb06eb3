// A task walks all tokens for one band of channels. Its last inputs lie in a ring, by token.
#include <algorithm>

#include "cpu/math.h"
#include "cpu/prefetch.h"
#include "cpu/threads.h"
#include "ops/causal_conv1d/causal_conv1d.h"

namespace jk {
namespace {

using namespace cpu;

constexpr int kBand = 256, kVectors = kBand / kLanes, kRowsAhead = 6;

struct Ring {
  Floats rows[kMaxConvTaps][kVectors];

  JK_INLINE Floats* operator[](unsigned token) { return rows[token % kMaxConvTaps]; }
  void ClearBefore(int token, int taps) {
    for (int d = 1; d < taps; ++d) std::fill_n((*this)[token - d], kVectors, Floats{});
  }
};

struct Band {
  int64_t first;
  int width, taps;
  Floats weights[kMaxConvTaps][kVectors], bias[kVectors] = {};  // by distance
  Ring inputs;

  Band(const ConvShape& shape, int64_t index)
      : first(index * kBand), width(Min<int64_t>(shape.channels - first, kBand)), taps(shape.taps) {
    for (int d = 0; d < taps; ++d) {
      float own[kBand] = {};
      for (int i = 0; i < width; ++i) own[i] = shape.Weight(first + i, d);
      std::memcpy(weights[d], own, sizeof(own));
    }
    ForVectors(shape.bias ? width : 0, [&](int64_t i, auto count) JK_LAMBDA {
      bias[i / kLanes] = Load(shape.bias, first + i, count);
    });
  }

  // Takes in vector v of token t, and gives its sum.
  JK_INLINE Floats Filter(int t, int v, Floats x) {
    Floats sum = bias[v] + weights[0][v] * x;
    for (int d = 1; d < taps; ++d) sum += weights[d][v] * inputs[t - d][v];
    inputs[t][v] = x;
    return sum;
  }
};

template <typename T>
void Forward(const ConvArgs args, int64_t index, bool malformed) {
  Band band(args, index);
  const int64_t stride = args.channels;
  for (int s = 0; s < args.sequences.Spans(); ++s) {
    const Span span = args.sequences.At(s, malformed);
    const T* x = static_cast<const T*>(args.x) + span.first * stride + band.first;
    T* y = static_cast<T*>(args.y) + span.first * stride + band.first;
    if (!span.Runs()) {
      for (int t = 0; t < span.tokens; ++t, y += stride)
        std::fill_n(y, band.width, FromFloat<T>(span.Filler()));
      continue;
    }
    const auto for_state = [&](int end, auto visit) JK_LAMBDA {
      for (int d = 1; args.states && d < args.taps; ++d) {
        T* row = static_cast<T*>(args.states) + band.first +
                 ((span.state + int64_t{1}) * (args.taps - 1) - d) * stride;
        ForVectors(band.width, [&](int64_t i, auto count) JK_LAMBDA {
          visit(row + i, band.inputs[end - d][i / kLanes], count);
        });
      }
    };
    band.inputs.ClearBefore(0, args.taps);
    if (span.Continues()) {
      for_state(0, [](T* at, Floats& input, auto count) JK_LAMBDA { input = Load(at, count); });
    }
    for (int t = 0; t < span.tokens; ++t, x += stride, y += stride) {
      if (args.sequences.Restarts(span, t)) band.inputs.ClearBefore(t, args.taps);
      PrefetchLinesAhead<kBand>(x, kRowsAhead * stride * sizeof(T));
      PrefetchLinesAhead<kBand>(y, kRowsAhead * stride * sizeof(T));
      ForVectors(band.width, [&](int64_t i, auto count) JK_LAMBDA {
        const Floats z = band.Filter(t, i / kLanes, Load(x + i, count));
        Store(y + i, args.has_silu ? z * Sigmoid(z) : z, count);
      });
    }
    for_state(span.tokens,
              [](T* at, Floats input, auto count) JK_LAMBDA { Store(at, input, count); });
  }
}

template <typename T>
void Backward(const ConvBackwardArgs args, int64_t index) {
  Band band(args, index);
  Ring x_grads;
  Floats weight_grads[kMaxConvTaps][kVectors] = {}, bias_grads[kVectors] = {};
  const int64_t stride = args.channels;
  for (int s = 0; s < args.sequences.count; ++s) {
    const Span span = args.sequences.At(s, false);
    const int64_t start = span.first * stride + band.first;
    const T* x = static_cast<const T*>(args.x) + start;
    const T* y_grad = static_cast<const T*>(args.y_grad) + start;
    const auto finish = [&](int t) {
      T* x_grad = static_cast<T*>(args.x_grad) + start + t * stride;
      ForVectors(band.width, [&](int64_t i, auto count)
                                 JK_LAMBDA { Store(x_grad + i, x_grads[t][i / kLanes], count); });
    };
    int reach = 0;  // the tokens of this segment that the filter covers
    for (int t = 0; t < span.tokens; ++t, x += stride, y_grad += stride) {
      if (t == 0 || args.sequences.Restarts(span, t))
        band.inputs.ClearBefore(t, args.taps), reach = 0;
      reach = Min(reach + 1, args.taps);
      PrefetchLinesAhead<kBand>(x, kRowsAhead * stride * sizeof(T));
      PrefetchLinesAhead<kBand>(y_grad, kRowsAhead * stride * sizeof(T));
      ForVectors(band.width, [&](int64_t i, auto count) JK_LAMBDA {
        const int v = i / kLanes;
        const Floats z = band.Filter(t, v, Load(x + i, count));
        Floats z_grad = Load(y_grad + i, count);
        if (args.has_silu) {
          const Floats sigmoid = Sigmoid(z);
          z_grad *= sigmoid * (1.0f + z * (1.0f - sigmoid));
        }
        bias_grads[v] += z_grad, x_grads[t][v] = Floats{};
        for (int d = 0; d < reach; ++d) {
          weight_grads[d][v] += z_grad * band.inputs[t - d][v];
          x_grads[t - d][v] += z_grad * band.weights[d][v];
        }
      });
      if (t + 1 >= args.taps) finish(t + 1 - args.taps);
    }
    for (int t = Max(span.tokens + 1 - args.taps, 0); t < span.tokens; ++t) finish(t);
  }
  for (int i = 0; i < band.width; ++i) {
    float* taps = args.weight_grad + (band.first + i) * args.taps;
    for (int d = 0; d < args.taps; ++d)
      taps[args.taps - 1 - d] = weight_grads[d][i / kLanes][i % kLanes];
    if (args.bias_grad) args.bias_grad[band.first + i] = bias_grads[i / kLanes][i % kLanes];
  }
}

template <typename Body>
void ForBands(const Device& device, const ConvShape& shape, Body body) {
  const int64_t cost = (shape.sequences.AllTokens() + 4) * shape.taps * kBand;
  VisitFloat(shape.dtype, [&](auto type) {
    ParallelFor(device, CeilDiv(shape.channels, kBand), cost, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) body(type, index);
    });
  });
}

}  // namespace

void CausalConv(const Device& device, const ConvArgs& args) {
  const bool malformed = args.sequences.Malformed();
  ForBands(device, args,
           [&](auto type, int64_t index) { Forward<decltype(type)>(args, index, malformed); });
}

void CausalConvBackward(const Device& device, const ConvBackwardArgs& args) {
  ForBands(device, args, [&](auto type, int64_t index) { Backward<decltype(type)>(args, index); });
}

}  // namespace jk
