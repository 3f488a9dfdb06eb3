// How the forward and backward kernels divide heads among threads.
//
// A head is cut into units of two chunks of W elements, placed so that each rotated pair lies
// within a unit. The blockDim.x lanes of a row of the block share a head. With W = 8 each lane has
// one unit, and keeps its angles for a run of heads of one token. With W = 1, which takes any
// shape, a warp loops over the units of one head. Each block stays within one group of heads.
#pragma once

#include "gpu/async_copy.h"
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "gpu/rotation.h"
#include "gpu/vector.h"
#include "ops/rope/rope.h"

namespace jk::rope {

using namespace gpu;

inline constexpr int kWide = 8, kThreads = 128;

struct Tiling {
  int run;                                // heads in a run
  Divisor runs[RopeArgs::kGroups];        // runs in a row
  uint32_t block_end[RopeArgs::kGroups];  // where each group's blocks end
  Divisor shards, page_size;
  bool early;  // The heads are not ready until the kernel before has ended.
};

// The heads that one row of a block works on.
struct Run {
  uint32_t row, token;
  int first, count;  // The count is 0 past the end.
  Positions positions;
};

struct GroupBlock {
  int group;
  uint32_t index, count;
};

JK_DEVICE GroupBlock LocateBlock(const Tiling& tiling) {
  const int g = (blockIdx.x >= tiling.block_end[0]) + (blockIdx.x >= tiling.block_end[1]);
  const uint32_t begin = g == 0 ? 0 : tiling.block_end[g - 1];
  return {g, blockIdx.x - begin, tiling.block_end[g] - begin};
}

JK_DEVICE Run LocateRun(const RopeArgs& args, const Tiling& tiling, int g, uint32_t block) {
  const uint32_t index = block * blockDim.y + threadIdx.y, row = tiling.runs[g].Quotient(index);
  const int first = (index - row * tiling.runs[g].value) * tiling.run;
  const int count = row < args.rows ? Min(tiling.run, args.groups[g].heads - first) : 0;
  const uint32_t token = count > 0 ? tiling.shards.Quotient(row) : 0;
  // Read first, since the angles wait for them.
  return {row, token, first, count, ReadPositions(args.rotation, token)};
}

JK_INLINE int UnitCount(int head_dim, int rotary_size, int w) {
  return rotary_size / (2 * w) + CeilDiv(head_dim - rotary_size, 2 * w);
}

// One value for each of a unit's two chunks.
template <typename V>
struct Both {
  V a, b;
};

template <int W>
struct Unit {
  int index, a, b;  // a and b are places in the head.
  bool has_a, has_b, rotated;

  JK_DEVICE Unit(const RopeArgs& args, const HeadGroup& group, int unit, bool active)
      : index(unit) {
    const Rotation& rotation = args.rotation;
    const int size = group.rotate ? rotation.size : 0, turned = size / (2 * W);
    rotated = unit < turned;
    if (rotated) {
      const bool neighbours = W == 1 && rotation.pairing == Pairing::kAdjacent;
      a = rotation.offset + unit * (neighbours ? 2 : W);
      b = a + (neighbours ? 1 : size / 2);
      has_a = has_b = active;
    } else {
      const int rest = args.head_dim - size, gap = CeilDiv(rest, 2 * W) * W;
      const int place = (unit - turned) * W;
      a = (rotation.offset > 0 ? 0 : size) + place, b = a + gap;
      has_a = active && place < gap, has_b = active && place + gap < rest;
    }
    rotated = rotated && active;
  }

  // An absent chunk loads as zeros.
  template <typename T>
  JK_DEVICE Both<Packed<T, W>> Read(const T* head, bool wanted = true) const {
    Both<Packed<T, W>> chunks = {};
    if (wanted && has_a) chunks.a = LoadPacked<W>(head + a);
    if (wanted && has_b) chunks.b = LoadPacked<W>(head + b);
    return chunks;
  }

  template <typename T>
  JK_DEVICE void Write(T* head, const Both<Packed<T, W>>& chunks) const {
    if (has_a) StorePacked(head + a, chunks.a);
    if (has_b) StorePacked(head + b, chunks.b);
  }

  template <typename T>
  JK_DEVICE void Prefetch(const T* head) const {
    if (has_a) gpu::Prefetch(head + a);
    if (has_b) gpu::Prefetch(head + b);
  }

  JK_DEVICE Both<Fetched<W>> FetchWeights(const HeadGroup& group) const {
    Both<Fetched<W>> weights;
    if (group.weight) {
      weights.a.Read(group.weight, has_a ? a : 0), weights.b.Read(group.weight, has_b ? b : 0);
    }
    return weights;
  }

  // weight + offset, or 1 without a weight.
  static JK_DEVICE Both<Floats<W>> Gains(const RopeArgs& args, const HeadGroup& group,
                                         const Both<Fetched<W>>& weights) {
    if (!group.weight) return {Splat<W>(1.0f), Splat<W>(1.0f)};
    return {weights.a.Convert(group.weight.dtype) + Splat<W>(args.weight_offset),
            weights.b.Convert(group.weight.dtype) + Splat<W>(args.weight_offset)};
  }

  JK_DEVICE Both<Floats<W>> Gains(const RopeArgs& args, const HeadGroup& group) const {
    return Gains(args, group, FetchWeights(group));
  }
};

template <int W>
using Values = Both<Floats<W>>;

template <typename T, int W>
JK_DEVICE Values<W> Unpack(const Both<Packed<T, W>>& chunks) {
  return {Unpack(chunks.a), Unpack(chunks.b)};
}
template <typename T, int W>
JK_DEVICE Both<Packed<T, W>> Pack(const Values<W>& v) {
  return {gpu::Pack<T>(v.a), gpu::Pack<T>(v.b)};
}
template <int W>
JK_DEVICE Values<W> operator+(const Values<W>& x, const Values<W>& y) {
  return {x.a + y.a, x.b + y.b};
}
template <int W>
JK_DEVICE Values<W> operator*(const Values<W>& x, const Values<W>& y) {
  return {x.a * y.a, x.b * y.b};
}
template <int W>
JK_DEVICE Values<W> operator*(const Values<W>& x, float y) {
  return {x.a * y, x.b * y};
}
template <int W>
JK_DEVICE float Dot(const Values<W>& x, const Values<W>& y) {
  return Dot(x.a, y.a) + Dot(x.b, y.b);
}

// The mean over a head, given each lane's sum.
JK_DEVICE float HeadMean(const RopeArgs& args, float sum) {
  return WarpReduce(sum, Plus{}, blockDim.x) * FastDivide(1.0f, args.head_dim);
}

JK_DEVICE float InverseRms(const RopeArgs& args, float squares) {
  return rsqrtf(HeadMean(args, squares) + args.eps);
}

// The rotation of one unit of one token.
template <int W, Pairing kPairing>
class Turn {
  // Adjacent pairs lie within a wide chunk; all others lie across the two chunks.
  static constexpr bool kWithin = kPairing == Pairing::kAdjacent && W > 1;
  static constexpr int N = kWithin ? W / 2 : W;
  Angles<N> a_ = {}, b_ = {};

 public:
  JK_DEVICE Turn(const Rotation& rotation, const Run& run, const Unit<W>& unit) {
    if (!unit.rotated) return;
    if constexpr (kPairing == Pairing::kDense) {
      const int64_t row = int64_t{run.token} * rotation.size;
      const auto into_a = Load<W>(rotation.sin, row + unit.a) * -1.0f;
      const auto into_b = Load<W>(rotation.sin, row + unit.b);
      a_ = {Load<W>(rotation.cos, row + unit.a), rotation.transposed ? into_b : into_a};
      b_ = {Load<W>(rotation.cos, row + unit.b), rotation.transposed ? into_a : into_b};
    } else {
      const int32_t position = run.positions.time;
      const int first = unit.index * N, second = first + rotation.size / 4;
      FetchedRow<N> row_a, row_b;
      row_a.Read(rotation, position, first);
      if constexpr (kWithin) row_b.Read(rotation, position, second);
      a_ = row_a.Convert(rotation);
      if constexpr (kWithin) b_ = row_b.Convert(rotation);
      if (rotation.axes > 1) {
        TakeOtherAxes(rotation, run.positions, first, a_);
        if constexpr (kWithin) TakeOtherAxes(rotation, run.positions, second, b_);
      }
      if (rotation.transposed) {
        a_.sin = a_.sin * -1.0f;
        if constexpr (kWithin) b_.sin = b_.sin * -1.0f;
      }
    }
  }

  JK_DEVICE Values<W> operator()(const Unit<W>& unit, Values<W> v) const {
    if (!unit.rotated) return v;
    if constexpr (kWithin) {
      TurnAdjacent(v.a, a_), TurnAdjacent(v.b, b_);
    } else if constexpr (kPairing == Pairing::kDense) {
      v = {v.a * a_.cos + v.b * a_.sin, v.b * b_.cos + v.a * b_.sin};
    } else {
#pragma unroll
      for (int i = 0; i < W; ++i) TurnPair(v.a[i], v.b[i], a_.cos[i], a_.sin[i]);
    }
    return v;
  }
};

struct Plan {
  Tiling tiling;
  bool wide;
  dim3 block;

  unsigned blocks() const { return tiling.block_end[RopeArgs::kGroups - 1]; }
  unsigned blocks(int g) const { return tiling.block_end[g] - (g ? tiling.block_end[g - 1] : 0); }
};

// A large call gets runs of `longest_run` heads and blocks of `threads`. A group with partial sums
// gets at most one block for each of them.
inline Plan MakePlan(const RopeArgs& args, int longest_run, int threads) {
  const Rotation& rotation = args.rotation;
  const int units = Max(UnitCount(args.head_dim, rotation.size, kWide), 1);
  bool wide = args.head_dim % kWide == 0 && rotation.size % (2 * kWide) == 0 &&
              units <= kWarpSize &&
              Aligned(rotation.table.data, rotation.cos.data, rotation.sin.data);
  int64_t heads = 0;
  for (const HeadGroup& g : args.groups) {
    wide = wide && Aligned(g.in, g.out, g.weight.data, g.residual, g.sum, g.cache.data, g.saved,
                           g.sum_grad, g.partials);
    heads += g.heads * args.rows;
  }

  Plan plan{{1}, wide, dim3(kWarpSize, 1)};
  if (wide) {
    const int lanes = NextPowerOfTwo(units);
    // Small calls want many short threads in many blocks, since they wait only for latency.
    const int64_t per_multiprocessor = heads * lanes / Multiprocessors();
    plan.block = dim3(lanes, (per_multiprocessor < kThreads ? 64 : threads) / lanes);
    while (plan.tiling.run < longest_run && per_multiprocessor >= 4096 * plan.tiling.run) {
      plan.tiling.run *= 2;
    }
  }
  int64_t end = 0;
  for (int g = 0; g < RopeArgs::kGroups; ++g) {
    const int runs = CeilDiv(args.groups[g].heads, plan.tiling.run);
    int64_t blocks = CeilDiv(int64_t{Blocks(args.rows * runs, 1)}, plan.block.y);
    if (args.groups[g].partials) blocks = Min(blocks, args.partial_rows);
    plan.tiling.runs[g] = Divisor(runs);
    plan.tiling.block_end[g] = Blocks(end += blocks, 1);
  }
  plan.tiling.shards = Divisor(args.shards), plan.tiling.page_size = Divisor(args.page_size);
  return plan;
}

}  // namespace jk::rope
