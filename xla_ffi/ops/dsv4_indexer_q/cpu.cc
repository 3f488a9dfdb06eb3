#include "cpu/math.h"
#include "cpu/rotation.h"
#include "cpu/threads.h"
#include "ops/dsv4_indexer_q/dsv4_indexer_q.h"

namespace jk {
namespace {

using namespace cpu;

constexpr int kWidth = IndexerArgs::kWidth, kVectors = kWidth / kLanes;

// The butterflies whose two ends lie in one vector.
template <int kGap = 1>
JK_INLINE Floats HadamardWithin(Floats v) {
  if constexpr (kGap == kLanes) {
    return v;
  } else {
    const Floats sign = (LaneIds() & kGap) != 0 ? Splat(-1.0f) : Splat(1.0f);
    return HadamardWithin<2 * kGap>(v * sign + Exchange<kGap>(v));
  }
}

template <typename T>
void Head(const IndexerArgs& args, const Turn& turn, int64_t head) {
  const T* q = static_cast<const T*>(args.q) + head * kWidth;
  float turned[kWidth];
  for (int i = 0; i < args.rotation.offset; i += kLanes) Store(turned + i, Load(q + i));
  turn.Apply([&](int i, auto count) JK_LAMBDA { return Load(q + i, count); },
             [&](int i, Floats v, auto count) JK_LAMBDA { Store(turned + i, v, count); });

  Floats y[kVectors];
  for (int v = 0; v < kVectors; ++v) y[v] = HadamardWithin(Load(turned + v * kLanes));
#pragma GCC unroll 8
  for (int gap = 1; gap < kVectors; gap *= 2) {
#pragma GCC unroll 32
    for (int v = 0; v < kVectors; ++v) {
      if (v & gap) continue;
      const Floats difference = y[v] - y[v + gap];
      y[v] += y[v + gap], y[v + gap] = difference;
    }
  }

  Floats amax = Abs(y[0]);  // One NaN makes all of y NaN, and so this too.
  for (int v = 1; v < kVectors; ++v) amax = Larger(Abs(y[v]), amax);
  const float scale = IndexerArgs::Scale(Largest(amax)), factor = IndexerArgs::kUnitary / scale;
  for (int v = 0; v < kVectors; ++v) Store(args.q_fp8 + head * kWidth + v * kLanes, y[v] * factor);
  args.weights_out[head] = args.weights[head] * args.weight_scale * scale;
}

}  // namespace

void Dsv4IndexerQ(const Device& device, const IndexerArgs& args) {
  VisitFloat(args.dtype, [&](auto type) {
    ParallelFor(device, args.tokens, 4 * args.heads * kWidth, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const Turn turn(args.rotation, token, 0);
        for (int64_t h = 0; h < args.heads; ++h) {
          Head<decltype(type)>(args, turn, token * args.heads + h);
        }
      }
    });
  });
}

}  // namespace jk
