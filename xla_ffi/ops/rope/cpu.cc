#include <algorithm>

#include "common/sum_partials.h"
#include "cpu/norm.h"
#include "cpu/prefetch.h"
#include "cpu/rotation.h"
#include "cpu/threads.h"
#include "ops/rope/rope.h"

namespace jk {
namespace {

using namespace cpu;

// How many bytes reads run ahead of writes. Norms are found for kLanes heads at once.
template <typename T>
JK_INLINE int64_t Ahead(const RopeArgs& args, const HeadGroup& group) {
  return Max<int64_t>(kPrefetchBytes, group.normalize ? kLanes * sizeof(T) * args.head_dim : 0);
}

// Stores in a cache that is FP8 or split, after rounding as a plain store would.
template <typename T>
__attribute__((noinline)) void StoreIndirectly(const RopeArgs& args, const PagedArray& cache,
                                               int head, int64_t row, int i, Floats v, int count) {
  const auto put = [&](auto type, Floats values) {
    using Stored = decltype(type);
    Stored converted[kLanes];
    Store(converted, values);
    Stored* to = static_cast<Stored*>(cache.data) + row;
    if (cache.contiguous()) return void(std::copy_n(converted, count, to + i));
    for (int lane = 0; lane < count; ++lane) to[cache.Element(i + lane)] = converted[lane];
  };
  if (!IsFp8(args.cache_dtype)) return put(T{}, v);
  const Floats scaled = RoundTo<T>(v) / cache.Scale(head);
  args.cache_dtype == DType::kFp8 ? put(Fp8{}, scaled) : put(Fp8Fnuz{}, scaled);
}

// Calls store(i, values, count) on the part of a head that goes with these pairs: themselves,
// turned, and with the first ones all the rest, through pass(values, i, count).
template <typename T, typename Passer, typename Storer>
JK_INLINE void TurnHead(const RopeArgs& args, const HeadGroup& group, const Turn& turn, bool first,
                        const T* x, Passer&& pass, Storer&& store) {
  const int size = group.rotate ? args.rotation.size : 0;
  const int64_t ahead = Ahead<T>(args, group);
  const auto load = [&](int i, auto count) JK_LAMBDA {
    PrefetchAhead(x + i, ahead);
    return Load(x + i, count);
  };
  if (size > 0) turn.Apply(load, store);
  if (!first) return;
  const int start = args.rotation.offset > 0 ? 0 : size;
  ForVectors(args.head_dim - size, [&](int i, auto count) JK_LAMBDA {
    store(start + i, pass(load(start + i, count), start + i, count), count);
  });
}

constexpr auto kUnchanged = [](Floats v, int, auto) JK_LAMBDA { return v; };

template <typename T, bool kNormalize>
void ForwardHeads(const RopeArgs& args, const HeadGroup& group, int64_t row, const Turn& turn,
                  bool first) {
  const int width = args.head_dim;
  const AnyFloats weight = group.weight;
  const float weight_offset = args.weight_offset;
  const int64_t slot = group.out ? 0 : args.slots[row / args.shards];
  if (!group.out && !InRange(slot, args.pages * args.page_size)) return;

  const T* heads = static_cast<const T*>(group.in) + row * group.in_stride;
  if (group.residual) {
    T* sum = static_cast<T*>(group.sum) + row * group.in_stride;
    const T* residual = static_cast<const T*>(group.residual) + row * group.in_stride;
    if (first) Add(heads, residual, sum, int64_t{group.heads} * width);
    heads = sum;
  }

  EvenOddTurn even_odd;
  const bool in_twos = std::is_same_v<T, BFloat16> && group.rotate && even_odd.Assign(turn, width);

  const int64_t ahead = Ahead<T>(args, group);
  const int64_t out_ahead = group.out ? kPrefetchBytes : 0;  // Slots are scattered.
  float inverse_rms[kLanes];
  for (int h = 0; h < group.heads; ++h) {
    const T* x = heads + int64_t{h} * width;
    if (kNormalize && h % kLanes == 0) {
      InverseRmsOfEach(x, group.heads - h, width, args.eps, inverse_rms);
    }
    T* out = nullptr;
    int cache_head = 0;
    int64_t cache_row = 0;
    if (group.out) {
      out = static_cast<T*>(group.out) + row * group.out_stride + int64_t{h} * width;
    } else {
      cache_head = row % args.shards * group.heads + h;
      cache_row = group.cache.Row(cache_head, slot / args.page_size, slot % args.page_size);
      if (group.cache.contiguous() && args.cache_dtype == args.dtype) {
        out = static_cast<T*>(group.cache.data) + cache_row;
      }
    }

    const float r = kNormalize ? inverse_rms[h % kLanes] : 1.0f;
    if (in_twos && out) {
      const auto load = [&](int64_t i) JK_LAMBDA {
        PrefetchAhead(x + i, ahead), PrefetchAhead(out + i, out_ahead);
        return LoadTwo(x + i);
      };
      even_odd.Apply(load,
                     [&](int64_t i, Two v) JK_LAMBDA { StoreTwo(out + i, {v.a * r, v.b * r}); });
      continue;
    }
    const auto pass = [&](Floats v, int i, auto count) JK_LAMBDA {
      return kNormalize ? v * Gain(weight, weight_offset, i, count) : v;
    };
    TurnHead(args, group, turn, first, x, pass, [&](int i, Floats v, auto count) JK_LAMBDA {
      if (kNormalize) v *= r;
      if (__builtin_expect(!out, false)) {
        return StoreIndirectly<T>(args, group.cache, cache_head, cache_row, i, v, count);
      }
      PrefetchAhead(out + i, out_ahead);
      Store(out + i, v, count);
    });
  }
}

// Calls body(turn, first) for each run of pairs of a row. Real heads have just one.
template <typename Body>
void ForTurns(const RopeArgs& args, int64_t row, Body body) {
  for (int pair = 0; pair == 0 || pair < args.rotation.size / 2; pair += Turn::kPairs) {
    body(Turn(args.rotation, row / args.shards, pair), pair == 0);
  }
}

template <typename T>
void ForwardRow(const RopeArgs& args, int64_t row) {
  ForTurns(args, row, [&](const Turn& turn, bool first) {
    for (const HeadGroup& group : args.groups) {
      if (group.heads == 0) continue;
      if (!group.normalize) {
        ForwardHeads<T, false>(args, group, row, turn, first);
      } else if (!group.weight) {
        ForwardHeads<T, true>(args, group, row, turn, first);
      } else {
        const Turn weighted(turn, group.weight, args.weight_offset);
        ForwardHeads<T, true>(args, group, row, weighted, first);
      }
    }
  });
}

// The sum over a run of pairs of (the turned-back gradient) * gain * x.
template <typename T>
float PartialDot(const RopeArgs& args, const HeadGroup& group, const Turn& turn, bool first,
                 const T* grad, const T* x) {
  Floats dot{};
  TurnHead(args, group, turn, first, grad, kUnchanged, [&](int i, Floats g, auto count) JK_LAMBDA {
    const Floats term = g * Gain(group.weight, args.weight_offset, i, count) * Load(x + i, count);
    dot += LaneIds() < int{count} ? term : 0;
  });
  return Sum(dot);
}

template <typename T>
void BackwardHeads(const RopeArgs& args, const HeadGroup& group, int64_t row, const Turn& turn,
                   bool first, float* partial) {
  const int width = args.head_dim;
  for (int h = 0; h < group.heads; ++h) {
    const int64_t start = row * group.out_stride + int64_t{h} * width;
    const T* grad = static_cast<const T*>(group.in) + row * group.in_stride + int64_t{h} * width;
    const T* x = static_cast<const T*>(group.saved) + start;
    const T* sum_grad = group.sum_grad ? static_cast<const T*>(group.sum_grad) + start : nullptr;
    T* out = static_cast<T*>(group.out) + start;

    float dot = 0;
    if (args.rotation.size / 2 <= Turn::kPairs) {
      dot = PartialDot(args, group, turn, true, grad, x);
    } else {
      ForTurns(args, row, [&](const Turn& each, bool leading) {
        dot += PartialDot(args, group, each, leading, grad, x);
      });
    }
    const float r = InverseRms(x, width, args.eps), mean = dot * r / width;
    TurnHead(
        args, group, turn, first, grad, kUnchanged, [&](int i, Floats g, auto count) JK_LAMBDA {
          const Floats n = Load(x + i, count) * r;
          Floats result = r * (g * Gain(group.weight, args.weight_offset, i, count) - n * mean);
          if (sum_grad) result += Load(sum_grad + i, count);
          if (partial) Store(partial + i, Load(partial + i, count) + g * n, count);
          Store(out + i, result, count);
        });
  }
}

template <typename T>
void BackwardRow(const RopeArgs& args, int64_t row, int64_t part) {
  ForTurns(args, row, [&](const Turn& turn, bool first) {
    for (const HeadGroup& group : args.groups) {
      if (group.heads == 0) continue;
      float* partial = group.partials ? group.partials + part * args.head_dim : nullptr;
      group.normalize ? BackwardHeads<T>(args, group, row, turn, first, partial)
                      : ForwardHeads<T, false>(args, group, row, turn, first);
    }
  });
}

int64_t RowCost(const RopeArgs& args) {
  int64_t heads = 0;
  for (const HeadGroup& group : args.groups) heads += group.heads;
  return heads * args.head_dim;
}

}  // namespace

void Rope(const Device& device, const RopeArgs& args) {
  if (RowCost(args) == 0) return;
  VisitFloat(args.dtype, [&](auto type) {
    ParallelFor(device, args.rows, RowCost(args), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) ForwardRow<decltype(type)>(args, row);
    });
  });
}

void NormRopeBackward(const Device& device, const RopeArgs& args) {
  // Each partial sum owns a fixed run of rows, whichever thread computes it.
  const int64_t parts = args.partial_rows > 0 ? args.partial_rows : args.rows;
  const int64_t run = CeilDiv(args.rows, Max<int64_t>(parts, 1));
  for (const HeadGroup& group : args.groups) {
    if (group.partials) std::fill_n(group.partials, parts * args.head_dim, 0.0f);
  }
  VisitFloat(args.dtype, [&](auto type) {
    ParallelFor(device, parts, 2 * run * RowCost(args), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * run; row < Min(end * run, args.rows); ++row) {
        BackwardRow<decltype(type)>(args, row, row / run);
      }
    });
  });
  for (const HeadGroup& group : args.groups) {
    if (!group.partials) continue;
    SumPartials(device, group.partials, parts, args.head_dim, args.head_dim, group.weight_grad);
  }
}

}  // namespace jk
