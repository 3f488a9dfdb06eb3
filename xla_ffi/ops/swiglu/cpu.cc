#include "cpu/math.h"
#include "cpu/threads.h"
#include "ops/swiglu/swiglu.h"

namespace jk {
namespace {

using namespace cpu;

constexpr int64_t kPiece = 512;  // Long rows are cut up, so that one row can use every thread.

template <typename T, bool kBackward>
void Piece(const SwigluArgs args, int64_t row, int64_t column) {
  const int64_t in = row * args.stride + column, out = row * args.width + column;
  const int64_t width = Min(kPiece, args.width - column);
  // In one loop, the chain of dependent operations would be too long for the CPU to overlap.
  alignas(64) float exponentials[kPiece];
  ForVectors(width, [&](int64_t i, auto count) JK_LAMBDA {
    __builtin_prefetch(static_cast<const T*>(args.up) + in + i);
    Store(exponentials + i, Exp(-Load(static_cast<const T*>(args.gate) + in + i, count)));
  });
  ForVectors(width, [&](int64_t i, auto count) JK_LAMBDA {
    __builtin_prefetch(static_cast<const T*>(args.gate) + in + i + kPiece);
    const Floats gate = Load(static_cast<const T*>(args.gate) + in + i, count);
    const Floats up = Load(static_cast<const T*>(args.up) + in + i, count);
    if constexpr (kBackward) {
      const Floats s = 1.0f / (1.0f + Load(exponentials + i));
      const Floats grad = Load(static_cast<const T*>(args.y_grad) + out + i, count) * s;
      Store(static_cast<T*>(args.gate_grad) + in + i, grad * up * (1.0f + gate * (1.0f - s)),
            count);
      Store(static_cast<T*>(args.up_grad) + in + i, grad * gate, count);
    } else {
      Store(static_cast<T*>(args.y) + out + i, gate / (1.0f + Load(exponentials + i)) * up, count);
    }
  });
}

}  // namespace

void Swiglu(const Device& device, const SwigluArgs& args) {
  const int64_t pieces = CeilDiv(args.width, kPiece);
  VisitFloat(args.dtype, [&](auto type) {
    const auto piece = args.y_grad ? Piece<decltype(type), true> : Piece<decltype(type), false>;
    ParallelFor(device, args.rows * pieces, 2 * Min(kPiece, args.width),
                [&](int64_t begin, int64_t end) {
                  for (int64_t i = begin; i < end; ++i)
                    piece(args, i / pieces, i % pieces * kPiece);
                });
  });
}

}  // namespace jk
