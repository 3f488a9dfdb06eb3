// A product whose epilogue reduces each tile of logits to its moments, and a kernel that merges a
// row's. The logits never reach memory. Those that are there already go through the same two steps.
//
// For a gradient, the epilogue cannot know a row's total. So it writes exp(r (c - reference)), and
// leaves the row's factor to whoever multiplies by them. The target's logit makes a good reference,
// since bfloat16 has range to spare; if any row's largest is too far from it, the product runs
// again.
#include "gemm/hopper.h"
#include "gemm/portable.h"
#include "gpu/reduce.h"
#include "ops/logprobs/gpu.h"

namespace jk {
namespace {

using namespace gpu;

// In units of d: how far the reference is above the guess, and may be from the largest logit.
constexpr float kReferenceLead = 25, kReferenceReach = 30;
constexpr int kWarps = 4, kTiles = kHeadPartColumns / kTile;

using Logits = Accumulator[1][kTiles];

struct Workspace {
  int32_t* must_repeat;
  float *target_logits, *maxima;
  Moments* moments;  // [rows, parts]
  int32_t parts;

  explicit Workspace(const LogprobsArgs& args) : parts(CeilDiv(args.width, kHeadPartColumns)) {
    Require(args.scratch, "scratch is missing");
    RequireAligned(args.scratch);
    moments = reinterpret_cast<Moments*>(args.scratch);
    target_logits = &moments[args.rows * parts].max, maxima = target_logits + args.rows;
    must_repeat = reinterpret_cast<int32_t*>(maxima + args.rows);
  }
};

struct HeadJob {
  LogprobsArgs args;
  Workspace work;
  Factor down, across;
  Output output;
  const float* guesses;
  bool transposed, repeats;
  int32_t tile_rows, tile_columns;
  Bands bands;

  unsigned SetTile(int rows, int columns) {
    tile_rows = rows, tile_columns = columns;
    bands = Bands(CeilDiv(args.rows, rows), work.parts, BandTiles(rows, down.width));
    return Blocks(int64_t{bands.down} * bands.across, 1);
  }

  JK_INLINE bool ReadsEarly() const { return false; }

  JK_DEVICE bool Find(uint32_t index, Cursor&, ResultTile& tile) const {
    int row, column;
    if (!bands.Find(index, row, column) || (repeats && !*work.must_repeat)) return false;
    tile.group = column, tile.terms = down.width;
    tile.first_row = row * tile_rows, tile.rows = Min<int>(tile_rows, args.rows - tile.first_row);
    tile.first_column = column * tile_columns;
    tile.columns = Min<int>(tile_columns, args.width - tile.first_column);
    return true;
  }

  JK_DEVICE Window Down(const ResultTile& tile) const { return {tile.first_row, tile.rows, 0}; }
  JK_DEVICE Window Across(const ResultTile& tile) const {
    return transposed ? Window{0, tile.terms, tile.first_column}
                      : Window{tile.first_column, tile.columns, 0};
  }

  JK_DEVICE float Reference(int row, float rate, bool is_repeat) const {
    return is_repeat ? work.maxima[row]
                     : Capped(guesses[row], args.softcap) + kReferenceLead / rate;
  }

  // A warp has 16 whole rows of the tile.
  template <bool kSwapped>
  JK_DEVICE void Finish(const ResultTile& tile, Logits& sums, int first_row, int,
                        Staging& staging) const {
    Measure(tile, sums, first_row, output.y);
    if (output.y) output.Finish<false>(tile, sums, first_row, 0, staging);
  }

  // Stores the rows' moments. With `has_gradient`, it leaves the exponentials in `sums`.
  JK_DEVICE void Measure(const ResultTile& tile, Logits& sums, int first_row,
                         bool has_gradient) const {
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kTiles * kLaneElements; ++i) {
        const int t = i / kLaneElements, e = i % kLaneElements;
        visit(sums[0][t].x[e], RowSlot(e), t * kTile + TileColumn(e));
      }
    };
    int rows[kLaneRows], targets[kLaneRows];
    float rates[kLaneRows], factors[kLaneRows] = {};
    Moments m[kLaneRows];
    bool has_target = false;
#pragma unroll
    for (int slot = 0; slot < kLaneRows; ++slot) {
      rows[slot] = tile.first_row + Min(first_row + TileRow(slot), tile.rows - 1);
      targets[slot] = Max(args.targets[rows[slot]], -1) - tile.first_column;
      rates[slot] = args.Rate(rows[slot]), m[slot] = {-Infinity(), 0, 0, 0};
      if (has_gradient) factors[slot] = Reference(rows[slot], rates[slot], repeats);
    }
    const float cap = args.softcap, inverse_cap = cap ? 1 / cap : 0;
    if (cap) {
      for_each([&](float& z, int, int) {
        z = cap - FastDivide(2 * cap, 1 + FastExp2(z * (2 * kLog2E * inverse_cap)));
      });
    }
    if (tile.columns < kTiles * kTile) {
      for_each([&](float& c, int, int column) { c = column < tile.columns ? c : -Infinity(); });
    }
    for_each([&](float c, int slot, int) { m[slot].max = fmaxf(m[slot].max, c); });

    float bases[kLaneRows];
#pragma unroll
    for (int slot = 0; slot < kLaneRows; ++slot) {
      m[slot].max = RowMax(m[slot].max), bases[slot] = m[slot].max == -Infinity() ? 0 : m[slot].max;
      factors[slot] = Exponential((m[slot].max - factors[slot]) * rates[slot]);
      if (first_row + TileRow(slot) >= tile.rows) targets[slot] = -1;
      has_target |= InRange(targets[slot], tile.columns), rates[slot] *= kLog2E;
    }
    if (Ballot(has_target)) {
      for_each([&](float c, int slot, int column) {
        if (column == targets[slot]) work.target_logits[rows[slot]] = c;
      });
    }
    const auto add = [&](float c, int slot) {
      const float d = (c - bases[slot]) * rates[slot], e = FastExp2(d);
      m[slot].total += e, m[slot].first += e * fmaxf(d, kLowestExponent);
      return e;
    };
    if (!has_gradient) {
      for_each([&](float c, int slot, int) { add(c, slot); });
    } else if (!cap) {
      for_each([&](float& c, int slot, int) { c = add(c, slot) * factors[slot]; });
    } else {
      for_each([&](float& c, int slot, int) {
        c = add(c, slot) * factors[slot] * (1 - c * inverse_cap * (c * inverse_cap));
      });
    }
#pragma unroll
    for (int slot = 0; slot < kLaneRows; ++slot) {
      const Floats<4> own = {
          {m[slot].max, RowSum(m[slot].total), RowSum(m[slot].first) * (1 / kLog2E), 0}};
      if (TileColumn(0) == 0 && first_row + TileRow(slot) < tile.rows) {
        Store(&work.moments[int64_t{rows[slot]} * work.parts + tile.group].max, own);
      }
    }
  }
};

// A warp takes one part of 16 rows of logits.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    MeasureKernel(const JK_GRID_CONSTANT HeadJob job) {
  const LogprobsArgs& args = job.args;
  const int64_t number = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const int64_t first_row = number / job.work.parts * kTile;
  if (first_row >= args.rows) return;
  const int part = number % job.work.parts, first_column = part * kHeadPartColumns;
  const ResultTile tile{part, int(first_row), int(Min<int64_t>(args.rows - first_row, kTile)),
                        first_column, Min<int>(args.width - first_column, kHeadPartColumns)};
  Logits sums = {};
#pragma unroll
  for (int i = 0; i < kTiles * kLaneElements; ++i) {
    const int t = i / kLaneElements, e = i % kLaneElements, row = TileRow(RowSlot(e));
    const float* own = args.logits + (first_row + row) * args.width + first_column + TileColumn(0);
    const int column = t * kTile + TileColumn(e);
    if (row < tile.rows && column < tile.columns) sums[0][t].x[e] = own[column - TileColumn(0)];
  }
  job.Measure(tile, sums, 0, false);
}

// A warp takes a row. If `checks`, it only decides whether the product must be repeated.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    MergeKernel(const HeadJob job, float* factors, bool checks) {
  const LogprobsArgs& args = job.args;
  const Workspace& work = job.work;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (row >= args.rows) return;
  const Moments* parts = work.moments + row * work.parts;
  const float rate = args.Rate(row);
  Moments m{-Infinity(), 0, 0, 0};
#pragma unroll 4
  for (int i = Lane(); i < work.parts; i += kWarpSize) m.max = fmaxf(m.max, parts[i].max);
  m.max = WarpReduce(m.max, Maximum{});
  if (checks) {
    if (Lane() > 0) return;
    work.maxima[row] = m.max;
    if (fabsf((m.max - job.Reference(row, rate, false)) * rate) > kReferenceReach)
      atomicAdd(work.must_repeat, 1);
    return;
  }
#pragma unroll 4
  for (int i = Lane(); i < work.parts; i += kWarpSize) {
    const Moments part = Rebased(BitCast<Moments>(Load<4>(&parts[i].max)), m.max, rate);
    m.total += part.total, m.first += part.first;
  }
  m.total = WarpReduce(m.total, Plus{}), m.first = WarpReduce(m.first, Plus{});
  if (Lane() > 0) return;

  const int32_t target = args.targets[row];
  const float c = InRange(target, args.width) ? work.target_logits[row] : 0;
  const RowGradient gradient = args.Finish(row, m, c, true);
  if (!factors) return;
  // The target's own term must be a multiple of the factor too, so that cannot quite be 0.
  const float least = fabsf(gradient.target) * 0x1p-24f / m.total;
  const float constant = fabsf(gradient.constant) < least ? least : gradient.constant;
  const float lift = Exponential((m.max - job.Reference(row, rate, *work.must_repeat)) * rate);
  factors[row] = rate * constant / lift;
  if (!InRange(target, args.width) || constant == 0) return;
  const float t = args.softcap ? c / args.softcap : 0;
  const float own = (Exponential(Exponent(c, m.max, rate)) + gradient.target / constant) * lift;
  Store(static_cast<BFloat16*>(job.output.y) + row * args.width + target,
        Splat<1>(own * (1 - t * t)));
}

__global__ void ClearKernel(int32_t* count) { *count = 0; }

template <bool kTransposed>
void Multiply(const Device& device, HeadJob& job) {
#if defined(JK_HOPPER_HOST)
  using Large = hopper::LargeLoop<false, kTransposed>;
  if (hopper::Suits(job.down, DType::kBFloat16) && hopper::Suits(job.across, DType::kBFloat16) &&
      hopper::Run<Large>(device, job, job.down.width % hopper::kStep == 0)) {
    return;
  }
#endif
  using namespace portable;
  Run<Loop<BFloat16, Shape<64, kHeadPartColumns, 64, 4, 1>, Dense,
           kTransposed ? Transposed::kAcross : Transposed::kNeither>>(device, job);
}

}  // namespace

void gpu::LogprobsByParts(const Device& device, const LogprobsArgs& args) {
  Require(args.rows < INT32_MAX / 2, "there are too many rows");
  const HeadJob job{args, Workspace(args)};
  const int64_t warps = CeilDiv(args.rows, kTile) * job.work.parts;
  Launch(MeasureKernel, {Blocks(warps, kWarps), kWarps * kWarpSize}, device, job);
  Launch(MergeKernel, {Blocks(args.rows, kWarps), kWarps * kWarpSize}, device, job,
         static_cast<float*>(nullptr), false);
}

void HeadLogprobs(const Device& shared_device, const HeadArgs& head) {
  const Device device{shared_device.pool, shared_device.stream};  // Nothing here starts early.
  const LogprobsArgs& args = head.logprobs;
  HeadJob job{args,
              Workspace(args),
              Factor::Dense(head.x, args.rows, head.inputs),
              head.transposed ? Factor::Dense(head.weight, head.inputs, args.width)
                              : Factor::Dense(head.weight, args.width, head.inputs),
              {DType::kBFloat16, int32_t(args.width), args.logits_grad},
              head.guesses};
  job.output.Plan(), job.transposed = head.transposed;

  const auto multiply = head.transposed ? Multiply<true> : Multiply<false>;
  const LaunchShape merging{Blocks(args.rows, kWarps), kWarps * kWarpSize};
  multiply(device, job);
  if (head.factors) {
    Launch(ClearKernel, {1, 1}, device, job.work.must_repeat);
    Launch(MergeKernel, merging, device, job, head.factors, true);
    job.repeats = true, multiply(device, job);
  }
  Launch(MergeKernel, merging, device, job, head.factors, false);
}

}  // namespace jk
