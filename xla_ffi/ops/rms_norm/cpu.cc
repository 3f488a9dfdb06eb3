#include <algorithm>

#include "common/activation.h"
#include "common/sum_partials.h"
#include "cpu/norm.h"
#include "cpu/prefetch.h"
#include "cpu/threads.h"
#include "ops/rms_norm/rms_norm.h"

namespace jk {
namespace {

using namespace cpu;

// Arguments come by value, so that the compiler knows that stores leave them alone.
template <typename T>
void ForwardRow(const RmsNormArgs args, int64_t row) {
  const int64_t start = row * args.width;
  const T* x = static_cast<const T*>(args.x) + start;
  T* y = static_cast<T*>(args.y) + start;
  if (args.residual) {
    T* total = static_cast<T*>(args.total) + start;
    Add(x, static_cast<const T*>(args.residual) + start, total, args.width);
    x = total;
  }
  const float r = InverseRms(x, args.width, args.eps);
  if (args.addend || args.gate) {
    const T* other = static_cast<const T*>(args.gate ? args.gate : args.addend) + start;
    return ForVectors(args.width, [&](int64_t i, auto count) JK_LAMBDA {
      const Floats gain = Gain(args.weight, args.weight_offset, i, count);
      const Floats normed = Load(x + i, count) * r * gain, z = Load(other + i, count);
      Store(y + i, args.gate ? normed * z * Sigmoid(z) : normed + z, count);
    });
  }
  const int64_t next_row = args.width * sizeof(T);  // It arrives while this one is written.
  int64_t done = 0;
  if (args.weight && args.weight.dtype == args.dtype) {  // Then LoadTwo orders both alike.
    const T* weight = static_cast<const T*>(args.weight.data);
    for (; done + 2 * kLanes <= args.width; done += 2 * kLanes) {
      PrefetchLinesAhead<2 * kLanes>(x + done, next_row), PrefetchLinesAhead<2 * kLanes>(y + done);
      const Two v = LoadTwo(x + done), w = LoadTwo(weight + done);
      const float offset = args.weight_offset;
      StoreTwo(y + done, {v.a * r * (w.a + offset), v.b * r * (w.b + offset)});
    }
  }
  ForVectors(args.width - done, [&](int64_t rest, auto count) JK_LAMBDA {
    const int64_t i = done + rest;
    PrefetchAhead(x + i, next_row), PrefetchAhead(y + i);
    Store(y + i, Load(x + i, count) * r * Gain(args.weight, args.weight_offset, i, count), count);
  });
}

template <typename T, bool kGated>
void BackwardRow(const RmsNormBackwardArgs args, int64_t row, float* partial) {
  const int64_t start = row * args.width;
  const T* x = static_cast<const T*>(args.x) + start;
  const T* y_grad = static_cast<const T*>(args.y_grad) + start;
  const T* total_grad = args.total_grad ? static_cast<const T*>(args.total_grad) + start : nullptr;
  T* x_grad = static_cast<T*>(args.x_grad) + start;
  const T* gate = kGated ? static_cast<const T*>(args.gate) + start : nullptr;
  const auto normed_grad = [&](int64_t i, auto count) JK_LAMBDA {
    if constexpr (!kGated) return Load(y_grad + i, count);
    const Floats z = Load(gate + i, count);
    return Load(y_grad + i, count) * z * Sigmoid(z);
  };
  const auto g = [&](int64_t i, auto count) JK_LAMBDA {
    return normed_grad(i, count) * Gain(args.weight, args.weight_offset, i, count);
  };

  const float r = InverseRms(x, args.width, args.eps);
  const float dot = SumVectors(args.width, [&](int64_t i, auto count) JK_LAMBDA {
    return g(i, count) * Load(x + i, count);
  });
  const float mean = dot * r / args.width;
  ForVectors(args.width, [&](int64_t i, auto count) JK_LAMBDA {
    const Floats n = Load(x + i, count) * r;
    Floats grad = r * (g(i, count) - n * mean);
    if (total_grad) grad += Load(total_grad + i, count);
    if (partial) Store(partial + i, Load(partial + i, count) + normed_grad(i, count) * n, count);
    if constexpr (kGated) {
      const Floats z = Load(gate + i, count),
                   y = n * Gain(args.weight, args.weight_offset, i, count);
      Store(static_cast<T*>(args.gate_grad) + start + i,
            PlainSwiglu{}.Gradients(z, y, Sigmoid(z), Load(y_grad + i, count)).gate, count);
    }
    Store(x_grad + i, grad, count);
  });
}

}  // namespace

void RmsNorm(const Device& device, const RmsNormArgs& args) {
  VisitFloat(args.dtype, [&](auto type) {
    ParallelFor(device, args.rows, args.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) ForwardRow<decltype(type)>(args, row);
    });
  });
}

void RmsNormBackward(const Device& device, const RmsNormBackwardArgs& args) {
  // Each partial sum owns a fixed run of rows, whichever thread computes it.
  const int64_t parts = args.weight_grad ? args.partial_rows : args.rows;
  const int64_t run = CeilDiv(args.rows, Max<int64_t>(parts, 1));
  VisitFloat(args.dtype, [&](auto type) {
    ParallelFor(device, parts, 2 * run * args.width, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        float* partial = args.weight_grad ? args.partials + part * args.width : nullptr;
        if (partial) std::fill_n(partial, args.width, 0.0f);
        for (int64_t row = part * run; row < Min((part + 1) * run, args.rows); ++row) {
          (args.gate ? BackwardRow<decltype(type), true>
                     : BackwardRow<decltype(type), false>)(args, row, partial);
        }
      }
    });
  });
  if (args.weight_grad) {
    SumPartials(device, args.partials, parts, args.width, args.width, args.weight_grad);
  }
}

}  // namespace jk
