// Eight lanes share a token. Each has 8 adjacent elements of every group, and of the rotated part.
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "gpu/rotation.h"
#include "gpu/vector.h"
#include "ops/dsv4_cache/dsv4_cache.h"

namespace jk {
namespace {

using namespace gpu;
using Pages = Dsv4Pages;

constexpr int kOwn = 8, kLanes = Pages::kGroup / kOwn, kTokens = 16;  // kTokens to a block

template <typename T>
__global__ void __launch_bounds__(kLanes* kTokens, 4) StoreKernel(const Dsv4StoreArgs args) {
  const int64_t wanted = int64_t{blockIdx.x} * kTokens + threadIdx.y;
  const int64_t token = Min(wanted, args.tokens - 1);
  const int32_t slot = args.slots[token], position = args.rotation.Position(token);
  const int first = threadIdx.x * kOwn;

  Packed<T, kOwn> x[Pages::kGroups + 1];
  const T* in = static_cast<const T*>(args.rows) + token * Pages::kWidth + first;
#pragma unroll
  for (int g = 0; g <= Pages::kGroups; ++g) x[g] = LoadPacked<kOwn>(in + g * Pages::kGroup);
  FetchedRow<kOwn / 2> angles;
  angles.Read(args.rotation, position, first / 2);
  const bool stored = wanted == token && args.cache.Holds(slot);
  const Pages::Token to = args.cache.At(stored ? slot : 0);

  float squares = 0;
#pragma unroll
  for (int g = 0; g <= Pages::kGroups; ++g) squares += Dot(Unpack(x[g]), Unpack(x[g]));
  const float r = rsqrtf(WarpReduce(squares, Plus{}, kLanes) / Pages::kWidth + args.eps);
  const auto weighted = [&](int g) {
    const Floats<kOwn> v = Unpack(x[g]);
    return args.weight ? v * Load<kOwn>(args.weight, g * Pages::kGroup + first) : v;
  };

  uint8_t own_code = 0;
#pragma unroll
  for (int g = 0; g < Pages::kGroups; ++g) {
    const Floats<kOwn> v = weighted(g);
    const uint8_t code = Pages::EncodeScale(WarpReduce(LargestMagnitude(v), Maximum{}, kLanes) * r);
    if (threadIdx.x == g) own_code = code;
    const auto quantized = Pack<Fp8>(v * (r * Pages::InverseScale(code)));
    if (stored) StorePacked(to.quantized() + g * Pages::kGroup + first, quantized);
  }
  if (!stored) return;
  Floats<kOwn> v = weighted(Pages::kGroups) * r;
  TurnAdjacent(v, angles.Convert(args.rotation));
  Store(to.rotated() + first, v);
  if (threadIdx.x < Pages::kGroups) to.scales[threadIdx.x] = own_code;
}

template <typename T>
__global__ void __launch_bounds__(kLanes* kTokens) ReadKernel(const Dsv4Rows args) {
  const int64_t token = int64_t{blockIdx.x} * kTokens + threadIdx.y;
  if (token >= args.tokens) return;
  const int32_t slot = args.slots[token];
  const int first = threadIdx.x * kOwn;
  T* __restrict__ out = static_cast<T*>(args.rows) + token * Pages::kWidth + first;
  if (!args.cache.Holds(slot)) {
    for (int i = 0; i < Pages::kWidth; i += Pages::kGroup) Store(out + i, Splat<kOwn>(NaN()));
    return;
  }
  const Pages::Token from = args.cache.At(slot);
#pragma unroll
  for (int g = 0; g < Pages::kGroups; ++g) {
    const Floats<kOwn> v = Load<kOwn>(from.quantized() + g * Pages::kGroup + first);
    Store(out + g * Pages::kGroup, v * Pages::DecodeScale(from.scales[g]));
  }
  Store(out + Pages::kQuantized, Load<kOwn>(from.rotated() + first));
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
