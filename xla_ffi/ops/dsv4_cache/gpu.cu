// 32 lanes share a token, and each has 16 adjacent elements, so 4 lanes share a scale.
#include "gpu/index.h"
#include "gpu/norm.h"
#include "gpu/reduce.h"
#include "gpu/rotation.h"
#include "ops/dsv4_cache/dsv4_cache.h"

namespace jk {
namespace {

using namespace gpu;
using Pages = Dsv4Pages;

constexpr int kOwn = 16, kLanes = Pages::kWidth / kOwn, kGroupLanes = Pages::kGroup / kOwn;
constexpr int kTokens = 4;  // in a block

template <typename T>
__global__ void __launch_bounds__(kLanes* kTokens) StoreKernel(const Dsv4StoreArgs args) {
  const int64_t wanted = int64_t{blockIdx.x} * kTokens + threadIdx.y;
  const int64_t token = Min(wanted, args.tokens - 1);
  const int first = threadIdx.x * kOwn;
  const bool rotated = first >= Pages::kQuantized;

  const auto packed =
      LoadPacked<kOwn>(static_cast<const T*>(args.rows) + token * Pages::kWidth + first);
  const int32_t slot = args.slots[token];
  Angles<kOwn / 2> angles;
  if (rotated) {
    angles = ReadRow<kOwn / 2>(args.rotation, args.rotation.RowStart(token, 0),
                               (first - Pages::kQuantized) / 2);
  }
  const Floats<kOwn> gain = Gain<kOwn>(args.weight, 0, first), x = Unpack(packed);
  const float r = rsqrtf(WarpReduce(Dot(x, x), Plus{}, kLanes) / Pages::kWidth + args.eps);
  Floats<kOwn> v = x * r * gain;
  const uint8_t code = Pages::EncodeScale(WarpReduce(LargestMagnitude(v), Maximum{}, kGroupLanes));

  if (wanted != token || !args.cache.Holds(slot)) return;
  const Pages::Token to = args.cache.At(slot);
  if (rotated) {
    TurnAdjacent(v, angles);
    Store(to.rotated() + (first - Pages::kQuantized), v);
  } else {
    Store(to.quantized() + first, v * Pages::InverseScale(code));
    if (threadIdx.x % kGroupLanes == 0) to.scales[threadIdx.x / kGroupLanes] = code;
  }
}

template <typename T>
__global__ void __launch_bounds__(kLanes* kTokens) ReadKernel(const Dsv4Rows args) {
  const int64_t token = int64_t{blockIdx.x} * kTokens + threadIdx.y;
  if (token >= args.tokens) return;
  const int first = threadIdx.x * kOwn;
  Floats<kOwn> v = Splat<kOwn>(NaN());
  if (const int32_t slot = args.slots[token]; args.cache.Holds(slot)) {
    const Pages::Token from = args.cache.At(slot);
    v = first >= Pages::kQuantized ? Load<kOwn>(from.rotated() + (first - Pages::kQuantized))
                                   : Load<kOwn>(from.quantized() + first) *
                                         Pages::DecodeScale(from.scales[first / Pages::kGroup]);
  }
  Store(static_cast<T*>(args.rows) + token * Pages::kWidth + first, v);
}

}  // namespace

void Dsv4NormRopeStore(const Device& device, const Dsv4StoreArgs& args) {
  RequireAligned(args.cache.data, args.rows, args.weight.data, args.rotation.table.data);
  VisitFloat(args.dtype, [&](auto type) {
    Launch(StoreKernel<decltype(type)>, {Blocks(args.tokens, kTokens), dim3(kLanes, kTokens)},
           device, args);
  });
}

void Dsv4ReadCache(const Device& device, const Dsv4Rows& args) {
  RequireAligned(args.cache.data, args.rows);
  VisitFloat(args.dtype, [&](auto type) {
    Launch(ReadKernel<decltype(type)>, {Blocks(args.tokens, kTokens), dim3(kLanes, kTokens)},
           device, args);
  });
}

}  // namespace jk
