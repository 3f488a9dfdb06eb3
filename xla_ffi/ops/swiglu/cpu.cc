#include "cpu/math.h"
#include "cpu/threads.h"
#include "cpu/two.h"
#include "ops/swiglu/swiglu.h"

namespace jk {
namespace {

using namespace cpu;

constexpr int64_t kPiece = 512;  // Long rows are cut up, so that one row can use every thread.

// 1 + e^-x, in fewer operations than Exp. The price is a relative error of about 1e-7 |x|.
JK_INLINE Floats OnePlusExpOfMinus(Floats x) {
  const Floats t = Smaller(Splat(128.0f), Larger(Splat(-126.0f), x * -kLog2E));
  // Adding this leaves round(t) + 127 in the low bits.
  constexpr float kRounder = 12582912.0f + 127.0f;
  const Floats shifted = t + kRounder, f = t - (shifted - kRounder);
  Floats power = f * 1.3276472e-3f + 9.6755413e-3f;  // 2^f on [-1/2, 1/2], to 1e-7
  power = power * f + 5.5507133e-2f;
  power = power * f + 2.4022120e-1f;
  power = power * f + 6.9314697e-1f;
  return (power * f + 1.0000001f) * Floats(Uints(shifted) << 23) + 1.0f;
}

template <typename T, typename A>
void Forward(const A activation, const SwigluArgs args, int64_t in, int64_t out, int64_t width) {
  const T* gate = static_cast<const T*>(args.gate) + in;
  const T* up = static_cast<const T*>(args.up) + in;
  T* y = static_cast<T*>(args.y) + out;
  const auto divisor = [&](Floats g) JK_LAMBDA { return OnePlusExpOfMinus(activation.Logit(g)); };
  const auto result = [&](Floats g, Floats u, Floats d)
                          JK_LAMBDA { return activation.Gate(g) / d * activation.Up(u); };
  // In one loop, the chain of dependent operations would be too long for the CPU to overlap.
  Two divisors[kPiece / (2 * kLanes)];
  const int64_t steps = width / (2 * kLanes), done = steps * 2 * kLanes;
  for (int64_t step = 0, i = 0; step < steps; ++step, i += 2 * kLanes) {
    __builtin_prefetch(up + i);
    const Two g = LoadTwo(gate + i);
    divisors[step] = {divisor(g.a), divisor(g.b)};
  }
  for (int64_t step = 0, i = 0; step < steps; ++step, i += 2 * kLanes) {
    __builtin_prefetch(gate + i + kPiece);
    const Two g = LoadTwo(gate + i), u = LoadTwo(up + i);
    StoreTwo(y + i, {result(g.a, u.a, divisors[step].a), result(g.b, u.b, divisors[step].b)});
  }
  ForVectors(width - done, [&](int64_t i, auto count) JK_LAMBDA {
    const Floats g = Load(gate + done + i, count);
    Store(y + done + i, result(g, Load(up + done + i, count), divisor(g)), count);
  });
}

template <typename T, typename A>
void Backward(const A activation, const SwigluArgs args, int64_t in, int64_t out, int64_t width) {
  alignas(64) float sigmoids[kPiece];
  ForVectors(width, [&](int64_t i, auto count) JK_LAMBDA {
    const Floats gate = Load(static_cast<const T*>(args.gate) + in + i, count);
    Store(sigmoids + i, 1.0f / OnePlusExpOfMinus(activation.Logit(gate)));
  });
  ForVectors(width, [&](int64_t i, auto count) JK_LAMBDA {
    const Floats gate = Load(static_cast<const T*>(args.gate) + in + i, count);
    const Floats up = Load(static_cast<const T*>(args.up) + in + i, count), s = Load(sigmoids + i);
    const Floats y_grad = Load(static_cast<const T*>(args.y_grad) + out + i, count);
    const GateAndUp<Floats> grads = activation.Gradients(gate, up, s, y_grad);
    Store(static_cast<T*>(args.gate_grad) + in + i, grads.gate, count);
    Store(static_cast<T*>(args.up_grad) + in + i, grads.up, count);
  });
}

template <typename T, typename A>
void Run(const Device& device, const A& activation, const SwigluArgs& args) {
  const int64_t pieces = CeilDiv(args.width, kPiece), cost = 2 * Min(kPiece, args.width);
  const auto run = args.y_grad ? Backward<T, A> : Forward<T, A>;
  ParallelFor(device, args.rows * pieces, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i / pieces, column = i % pieces * kPiece;
      run(activation, args, row * args.stride + column, row * args.width + column,
          Min(kPiece, args.width - column));
    }
  });
}

}  // namespace

void Swiglu(const Device& device, const Activation& activation, const SwigluArgs& args) {
  VisitFloat(args.dtype, [&](auto type) {
    VisitActivation(activation, [&](auto chosen) { Run<decltype(type)>(device, chosen, args); });
  });
}

}  // namespace jk
