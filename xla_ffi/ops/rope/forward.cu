#include "ops/rope/gpu_tiling.h"

namespace jk {
namespace rope {
namespace {

template <typename Stored, int W>
JK_DEVICE void StoreChunk(const PagedArray& cache, int64_t row, int d, const Floats<W>& v) {
  Stored* head = static_cast<Stored*>(cache.data) + row;
  if ((1 << cache.run_shift) >= W) return Store(head + cache.Element(d), v);
#pragma unroll
  for (int i = 0; i < W; ++i) Store(head + cache.Element(d + i), Floats<1>{{v[i]}});
}

// Where the heads of a run go.
template <typename T, bool kCached>
class Destination {
  T* out_ = nullptr;
  int64_t cache_row_ = -1;
  int cache_head_ = 0;

 public:
  JK_DEVICE Destination(const RopeArgs& args, const Tiling& tiling, const HeadGroup& group,
                        Run run) {
    if (!kCached || group.out) {
      out_ = static_cast<T*>(group.out) + run.row * group.out_stride +
             int64_t{run.first} * args.head_dim;
    } else if (run.count > 0) {
      const int slot = args.slots[run.token];
      const uint32_t page = tiling.page_size.Quotient(slot);
      cache_head_ = (run.row - run.token * args.shards) * group.heads + run.first;
      if (slot >= 0 && page < args.pages) {
        cache_row_ = group.cache.Row(cache_head_, page, slot - page * args.page_size);
      }
    }
  }

  template <int W>
  JK_DEVICE void Put(const RopeArgs& args, const HeadGroup& group, const Unit<W>& unit, int h,
                     const Values<W>& values) const {
    const auto rounded = Pack<T>(values);
    if (!kCached || group.out) return unit.Write(out_ + int64_t{h} * args.head_dim, rounded);
    if (cache_row_ < 0) return;
    const int64_t row = cache_row_ + h * group.cache.head_stride;
    if (args.cache_dtype == args.dtype && group.cache.contiguous()) {
      return unit.Write(static_cast<T*>(group.cache.data) + row, rounded);
    }
    Packed<T, W> packed = rounded.a;
#pragma unroll 1
    for (int chunk = 0; chunk < unit.has_a + unit.has_b; ++chunk, packed = rounded.b) {
      Floats<W> v = Unpack(packed);
      const int d = chunk ? unit.b : unit.a;
      if (args.cache_dtype == args.dtype) {
        StoreChunk<T>(group.cache, row, d, v);
        continue;
      }
      const float scale = group.cache.Scale(cache_head_ + h);
#pragma unroll
      for (int i = 0; i < W; ++i) v[i] /= scale;
      args.cache_dtype == DType::kFp8 ? StoreChunk<Fp8>(group.cache, row, d, v)
                                      : StoreChunk<Fp8Fnuz>(group.cache, row, d, v);
    }
  }
};

// Adds the residual, if there is one, to the chunks that were read at `start`.
template <typename T, int W>
JK_DEVICE Values<W> WithResidual(const HeadGroup& group, const Unit<W>& unit, int64_t start,
                                 Both<Packed<T, W>> chunks, bool active) {
  if (group.residual && active) {
    const auto residual = unit.Read(static_cast<const T*>(group.residual) + start);
    chunks = Pack<T>(Unpack(chunks) + Unpack(residual));
    unit.Write(static_cast<T*>(group.sum) + start, chunks);
  }
  return Unpack(chunks);
}

template <typename T>
JK_DEVICE void StartCopy(Packed<T, kWide>* shared, const T* global, bool present) {
#pragma unroll
  for (int i = 0; i < sizeof(*shared) / kChunkBytes; ++i) {
    CopyChunkAsync(reinterpret_cast<Chunk*>(shared) + i, reinterpret_cast<const Chunk*>(global) + i,
                   present ? kChunkBytes : 0);
  }
}

// A thread fetches its whole run into shared memory at once, which keeps more bytes in flight than
// registers could. kExtras allows residuals and caches, which cost registers.
template <typename T, Pairing kPairing, bool kExtras>
__global__ void __launch_bounds__(kThreads, kExtras ? 4 : 6)
    WideKernel(const JK_GRID_CONSTANT RopeArgs args, const JK_GRID_CONSTANT Tiling tiling) {
  const bool early = kExtras && tiling.early;
  if (early) AdmitNextKernel();
  const GroupBlock block = LocateBlock(tiling);
  const HeadGroup& group = args.groups[block.group];
  const Run run = LocateRun(args, tiling, block.group, block.index);
  const Unit<kWide> unit(args, group, threadIdx.x, run.count > 0);
  int64_t start = run.row * group.in_stride + int64_t{run.first} * args.head_dim;

  const int threads = blockDim.x * blockDim.y;
  auto* staged = DynamicShared<Packed<T, kWide>>() + threadIdx.y * blockDim.x + threadIdx.x;
  const T* a = static_cast<const T*>(group.in) + start + (unit.has_a ? unit.a : 0);
  const T* b = static_cast<const T*>(group.in) + start + (unit.has_b ? unit.b : 0);
  const auto fetch_run = [&] {
#pragma unroll 1
    for (int h = 0; h < run.count; ++h, a += args.head_dim, b += args.head_dim) {
      StartCopy(staged + 2 * h * threads, a, unit.has_a);
      StartCopy(staged + (2 * h + 1) * threads, b, unit.has_b);
    }
    CommitCopies();
  };
  if (!early) fetch_run();
  const auto weights = unit.FetchWeights(group);
  const Destination<T, kExtras> destination(args, tiling, group, run);
  const Turn<kWide, kPairing> turn(args.rotation, run, unit);
  const Values<kWide> gains = unit.Gains(args, group, weights);
  if (early) AwaitEarlierKernels(), fetch_run();
  WaitForCopies<0>();

#pragma unroll 1
  for (int h = 0; h < tiling.run; ++h, start += args.head_dim, staged += 2 * threads) {
    const Both<Packed<T, kWide>> chunks = {staged[0], staged[threads]};
    Values<kWide> v = WithResidual(group, unit, start, chunks, kExtras && h < run.count);
    if (kPairing != Pairing::kDense && group.normalize) v = v * InverseRms(args, Dot(v, v)) * gains;
    if (h < run.count) destination.Put(args, group, unit, h, turn(unit, v));
  }
}

template <typename T, Pairing kPairing>
__global__ void __launch_bounds__(kWarpSize)
    AnyShapeKernel(const JK_GRID_CONSTANT RopeArgs args, const JK_GRID_CONSTANT Tiling tiling) {
  const GroupBlock block = LocateBlock(tiling);
  const HeadGroup& group = args.groups[block.group];
  const Run run = LocateRun(args, tiling, block.group, block.index);
  const int64_t start = run.row * group.in_stride + int64_t{run.first} * args.head_dim;
  const int units = CeilDiv(args.head_dim, 2);
  const auto read = [&](const Unit<1>& unit) {
    return WithResidual(group, unit, start, unit.Read(static_cast<const T*>(group.in) + start),
                        true);
  };

  float r = 1;
  if (group.normalize) {
    float squares = 0;
    for (int u = threadIdx.x; u < units; u += kWarpSize) {
      const Values<1> v = read(Unit<1>(args, group, u, true));
      squares += Dot(v, v);
    }
    r = InverseRms(args, squares);
  }
  const Destination<T, true> destination(args, tiling, group, run);
  for (int u = threadIdx.x; u < units; u += kWarpSize) {
    const Unit<1> unit(args, group, u, true);
    const Turn<1, kPairing> turn(args.rotation, run, unit);
    destination.Put(args, group, unit, 0, turn(unit, read(unit) * r * unit.Gains(args, group)));
  }
}

template <typename T>
auto ChooseKernel(const RopeArgs& args, bool wide) {
  constexpr Pairing kHalves = Pairing::kHalves, kAdjacent = Pairing::kAdjacent;
  if (args.rotation.pairing == Pairing::kDense) {
    return wide ? WideKernel<T, Pairing::kDense, false> : AnyShapeKernel<T, Pairing::kDense>;
  }
  if (!wide) return AnyShapeKernel<T, kHalves>;  // Its units are pairs, however those lie.
  const bool extras = args.slots || args.groups[0].residual || args.groups[1].residual;
  if (args.rotation.pairing == kHalves) {
    return extras ? WideKernel<T, kHalves, true> : WideKernel<T, kHalves, false>;
  }
  return extras ? WideKernel<T, kAdjacent, true> : WideKernel<T, kAdjacent, false>;
}

}  // namespace
}  // namespace rope

void Rope(const Device& device, const RopeArgs& args) {
  using namespace rope;
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    // Short runs suit memory best. Longer ones spread the cost of finding angles or slots.
    const bool costly = args.rotation.axes > 1 || args.slots;
    Plan plan = MakePlan(args, /*longest_run=*/(costly ? 16 : 8) / sizeof(T), kWarpSize);
    const size_t staged = plan.tiling.run * plan.block.x * plan.block.y * 2 * kWide * sizeof(T);
    const auto kernel = ChooseKernel<T>(args, plan.wide);
    const LaunchShape shape{plan.blocks(), plan.block, plan.wide ? staged : 0};
    // Only a decode step's kernel, rope_qkv_to_cache, knows how to wait.
    plan.tiling.early = device.follows_kernel && plan.wide && args.slots && args.rotation.table;
    if (plan.tiling.early) return LaunchEarly(kernel, shape, device, args, plan.tiling);
    Launch(kernel, shape, device, args, plan.tiling);
  });
}

}  // namespace jk
