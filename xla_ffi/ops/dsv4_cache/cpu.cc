#include "cpu/norm.h"
#include "cpu/rotation.h"
#include "cpu/threads.h"
#include "ops/dsv4_cache/dsv4_cache.h"

namespace jk {
namespace {

using namespace cpu;
using Pages = Dsv4Pages;

template <typename T>
void StoreToken(const Dsv4StoreArgs& args, int64_t token) {
  if (!args.cache.Holds(args.slots[token])) return;
  const Pages::Token to = args.cache.At(args.slots[token]);
  const T* x = static_cast<const T*>(args.rows) + token * Pages::kWidth;
  const float r = InverseRms(x, Pages::kWidth, args.eps);
  const auto normalized = [&](int i, auto count) JK_LAMBDA {
    return Load(x + i, count) * r * Gain(args.weight, 0, i, count);
  };

  for (int group = 0; group < Pages::kGroups; ++group) {
    constexpr int kVectors = Pages::kGroup / kLanes;
    Floats values[kVectors], amax{};
    for (int v = 0; v < kVectors; ++v) {
      values[v] = normalized(group * Pages::kGroup + v * kLanes, Whole{});
      amax = Larger(Abs(values[v]), amax);
    }
    const uint8_t code = to.scales[group] = Pages::EncodeScale(Largest(amax));
    for (int v = 0; v < kVectors; ++v) {
      Store(to.quantized() + group * Pages::kGroup + v * kLanes,
            values[v] * Pages::InverseScale(code));
    }
  }
  Turn(args.rotation, token, 0).Apply(normalized, [&](int i, Floats v, auto count) JK_LAMBDA {
    Store(to.rotated() + (i - Pages::kQuantized), v, count);
  });
}

template <typename T>
void ReadToken(const Dsv4Rows& args, int64_t token) {
  T* out = static_cast<T*>(args.rows) + token * Pages::kWidth;
  if (!args.cache.Holds(args.slots[token])) {
    for (int i = 0; i < Pages::kWidth; i += kLanes) Store(out + i, Splat(NaN()));
    return;
  }
  const Pages::Token from = args.cache.At(args.slots[token]);
  for (int i = 0; i < Pages::kQuantized; i += kLanes) {
    Store(out + i, Load(from.quantized() + i) * Pages::DecodeScale(from.scales[i / Pages::kGroup]));
  }
  for (int i = 0; i < Pages::kRotary; i += kLanes) {
    Store(out + Pages::kQuantized + i, Load(from.rotated() + i));
  }
}

}  // namespace

void Dsv4NormRopeStore(const Device& device, const Dsv4StoreArgs& args) {
  VisitFloat(args.dtype, [&](auto type) {
    ParallelFor(device, args.tokens, 2 * Pages::kWidth, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) StoreToken<decltype(type)>(args, token);
    });
  });
}

void Dsv4ReadCache(const Device& device, const Dsv4Rows& args) {
  VisitFloat(args.dtype, [&](auto type) {
    ParallelFor(device, args.tokens, Pages::kWidth, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) ReadToken<decltype(type)>(args, token);
    });
  });
}

}  // namespace jk
