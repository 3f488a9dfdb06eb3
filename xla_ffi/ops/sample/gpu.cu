// One block draws from a narrow row. A wide row is cut into pieces, which three launches read: for
// its extremes, for its histogram, and to list the few tokens that the draw may look at. Then one
// block draws from that list.
#include "gpu/reduce.h"
#include "ops/argmax/gpu.h"
#include "ops/sample/gpu_histogram.h"
#include "ops/sample/workspace.h"

namespace jk {
namespace {

using namespace gpu;
using namespace selection;

constexpr int kStripWidth = kThreads * Strip::kSize;
static_assert(kMaxPieces <= kThreads);

// Block (x, y) takes piece y of row x.
struct Job {
  SampleArgs args;
  Rows logits;
  Pieces pieces;
  uint32_t capacity;

  JK_DEVICE Workspace& workspace() const {
    char* bytes = static_cast<char*>(args.scratch) + blockIdx.x * args.scratch_bytes;
    return *reinterpret_cast<Workspace*>(bytes);
  }

  // Calls body(strip) for the block's piece. prepare() comes first, while the first strip loads,
  // and may call it off by returning false.
  template <typename Prepare, typename Body>
  JK_DEVICE void ForStrips(Prepare prepare, Body body) const {
    const uint32_t first = pieces.Begin(blockIdx.y), end = pieces.End(blockIdx.y);
    for (uint32_t begin = first; begin < end; begin += kStripWidth) {
      Strip strip(begin, kThreads);
      strip.Load(logits, blockIdx.x, end);
      if (begin == first && !prepare()) return;
      strip.FillFrom(end, -Infinity());
      body(strip);
    }
  }
};

// -1 for a token without mass.
JK_DEVICE int BinOf(const Rule& rule, float depth) {
  return depth <= rule.deepest ? Min(static_cast<int>(depth * rule.bins_per_depth), kBins - 1) : -1;
}

JK_DEVICE uint64_t MassOf(const Rule& rule, float depth) {
  return static_cast<uint64_t>(FastExp2(-depth) * rule.top_mass);
}

struct Extremes {
  Rank first;
  float bottom;

  JK_DEVICE Extremes OfBlock() const {
    return {BlockReduce<kThreads>(first, Least{}), BlockReduce<kThreads>(bottom, Least{})};
  }
};

JK_DEVICE Extremes FindExtremes(const Job& job) {
  Leader leader;
  float bottom = Infinity();
  job.ForStrips([] { return true; },
                [&](Strip& strip) {
                  leader.See(strip);
#pragma unroll
                  for (int i = 0; i < Strip::kSize; ++i) {
                    if (strip[i] > -Infinity()) bottom = fminf(bottom, strip[i]);
                  }
                });
  return Extremes{leader.rank(), bottom}.OfBlock();
}

// Fills the histograms from the block's piece, and gives its mass that min_p keeps.
template <typename Prepare>
JK_DEVICE uint64_t Tally(const Job& job, const Rule& rule, SharedHistogram& counts,
                         SharedHistogram& masses, Prepare prepare) {
  counts.Clear(), masses.Clear();
  uint64_t min_p_mass = 0;
  job.ForStrips(prepare, [&](Strip& strip) {
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) {
      const float depth = rule.Depth(strip[i]);
      const int bin = BinOf(rule, depth);
      if (bin < 0) continue;
      const uint64_t mass = MassOf(rule, depth);
      masses.Add(bin, mass);
      if (rule.top_k) counts.Count(bin);
      if (depth <= rule.min_p_depth) min_p_mass += mass;
    }
  });
  __syncthreads();
  return BlockReduce<kThreads>(min_p_mass, Plus{});
}

JK_DEVICE void ReadSums(const Workspace& from, const Rule& rule, SharedHistogram& counts,
                        SharedHistogram& masses) {
  masses.Read(from.masses);
  if (rule.top_k) counts.Read(from.counts), counts.Accumulate();
  masses.Accumulate();
}

// The Team that selection.h describes. Its source is the list, or without one the row.
struct Block {
  static constexpr uint32_t kFocusSize = 2048;
  struct Focused {
    Listed tokens[kFocusSize];
    uint32_t size;
  };

  Rule rule;
  SharedHistogram &counts, &masses, &fine;
  Focused& focused;
  const Job& job;
  uint64_t min_p_mass = 0;
  const Listed* list = nullptr;
  uint32_t size = job.pieces.width;
  int bin = -1;

  // Copies the bin's tokens to shared memory, if they fit.
  JK_DEVICE void Focus(int wanted) {
    bin = wanted;
    __syncthreads();
    if (threadIdx.x == 0) focused.size = 0;
    __syncthreads();
    Scan([&](Listed token) {
      const uint32_t slot = atomicAdd(&focused.size, 1u);
      if (slot < kFocusSize) focused.tokens[slot] = token;
    });
    __syncthreads();
  }

  template <typename Body>
  JK_DEVICE void ForFocused(Body body) const {
    const auto visit = [&](Listed token) {
      body(RankOf(token.logit, token.place), MassOf(rule, rule.Depth(token.logit)));
    };
    const uint32_t count = focused.size;
    if (count > kFocusSize) return Scan(visit);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count; i += kThreads) visit(focused.tokens[i]);
  }

  template <typename Visitor>
  JK_DEVICE void Scan(Visitor visit) const {
    constexpr int kBatch = 8;  // loads in flight
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < size; first += kBatch * kThreads) {
      Listed tokens[kBatch];
      const auto place = [&](int i) { return Min(first + i * kThreads, size - 1); };
      if (list) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) tokens[i] = list[place(i)];
      } else {
        job.logits.Visit(blockIdx.x, 0, [&](auto* row) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) tokens[i] = {Load<1>(row + place(i))[0], place(i)};
        });
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kThreads >= size) break;
        if (BinOf(rule, rule.Depth(tokens[i].logit)) == bin) visit(tokens[i]);
      }
    }
  }

  JK_DEVICE uint64_t Least(uint64_t n) const { return BlockReduce<kThreads>(n, gpu::Least{}); }
  JK_DEVICE uint64_t Sum(uint64_t n) const { return BlockReduce<kThreads>(n, Plus{}); }
};

__global__ void __launch_bounds__(kThreads) ExtremesKernel(const Job job) {
  AdmitNextKernel(), AwaitEarlierKernels();
  Workspace& work = job.workspace();
  if (blockIdx.y == 0) {
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads)
      work.counts[bin] = work.masses[bin] = 0;
    if (threadIdx.x == 0) work.min_p_mass = 0, work.listed = 0;
  }
  const Extremes extremes = FindExtremes(job);
  if (threadIdx.x == 0) {
    work.firsts[blockIdx.y] = extremes.first, work.bottoms[blockIdx.y] = extremes.bottom;
  }
}

__global__ void __launch_bounds__(kThreads) HistogramKernel(const Job job) {
  AdmitNextKernel(), AwaitEarlierKernels();
  __shared__ SharedHistogram counts, masses;
  Workspace& work = job.workspace();
  const uint32_t piece = Min(threadIdx.x, job.pieces.count - 1);
  const Extremes of_piece{work.firsts[piece], work.bottoms[piece]};
  Rule rule;
  const unsigned long long min_p_mass = Tally(job, rule, counts, masses, [&] {
    const Extremes extremes = of_piece.OfBlock();
    rule = Rule(job.args, blockIdx.x, extremes.first, extremes.bottom);
    return !rule.greedy;
  });
  masses.AddTo(work.masses);
  if (rule.top_k) counts.AddTo(work.counts);
  if (threadIdx.x == 0) {
    atomicAdd(&work.min_p_mass, min_p_mass);
    if (blockIdx.y == 0) work.rule = rule;
  }
}

__global__ void __launch_bounds__(kThreads) ListKernel(const Job job) {
  AdmitNextKernel(), AwaitEarlierKernels();
  __shared__ SharedHistogram counts, masses;
  Workspace& work = job.workspace();
  const Rule rule = work.rule;
  const uint64_t min_p_mass = work.min_p_mass;
  if (rule.greedy) return;
  Forecast forecast;
  const auto prepare = [&] {
    ReadSums(work, rule, counts, masses);
    forecast = Forecast(rule, counts, masses, min_p_mass);
    return true;
  };
  job.ForStrips(prepare, [&](Strip& strip) {
    uint32_t wanted = 0, count = 0;
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) {
      if (forecast.Has(BinOf(rule, rule.Depth(strip[i])))) wanted |= 1u << i, ++count;
    }
    if (count == 0) return;
    uint32_t slot = atomicAdd(&work.listed, count);
#pragma unroll
    for (int i = 0; i < Strip::kSize; ++i) {
      if (wanted >> i & 1 && slot < job.capacity) work.list()[slot++] = {strip[i], strip.Column(i)};
    }
  });
}

template <bool kWide>
__global__ void __launch_bounds__(kThreads, 1) DrawKernel(const JK_GRID_CONSTANT Job job) {
  AdmitNextKernel(), AwaitEarlierKernels();
  __shared__ SharedHistogram counts, masses, fine;
  __shared__ Block::Focused focused;
  Block block{{}, counts, masses, fine, focused, job};
  const Rule& rule = block.rule;
  if constexpr (kWide) {
    Workspace& work = job.workspace();
    block.rule = work.rule, block.min_p_mass = work.min_p_mass;
    if (work.listed <= job.capacity) block.list = work.list(), block.size = work.listed;
    ReadSums(work, rule, counts, masses);
  } else {
    const Extremes extremes = FindExtremes(job);
    block.rule = Rule(job.args, blockIdx.x, extremes.first, extremes.bottom);
    block.min_p_mass = Tally(job, rule, counts, masses, [&] { return !rule.greedy; });
    if (rule.top_k) counts.Accumulate();
    masses.Accumulate();
  }
  const int32_t id = rule.greedy ? PlaceOf(rule.first) : Draw(block);
  if (threadIdx.x == 0) job.args.ids[blockIdx.x] = id;
}

}  // namespace

void Sample(const Device& device, const SampleArgs& args) {
  const unsigned rows = Blocks(args.rows, 1);
  Job job{args, Rows(args.logits.data, args.logits.dtype, args.width), Pieces(1, args.width, 1, 1)};
  if (!args.scratch) return LaunchEarly(DrawKernel<false>, {rows, kThreads}, device, job);

  const int64_t list_bytes = args.scratch_bytes - int64_t{sizeof(Workspace)};
  Require(list_bytes >= 0 && args.scratch_bytes % 8 == 0, "scratch has the wrong size");
  job.capacity = Min<int64_t>(list_bytes / sizeof(Listed), INT32_MAX);
  const int64_t most = Min<int64_t>(CeilDiv(args.width, kThreads * Strip::kRun), kMaxPieces);
  job.pieces = Pieces(rows, args.width, most, ResidentBlocks(HistogramKernel, kThreads));
  const LaunchShape shape{dim3(rows, job.pieces.count), kThreads};
  LaunchEarly(ExtremesKernel, shape, device, job);
  LaunchEarly(HistogramKernel, shape, device, job);
  LaunchEarly(ListKernel, shape, device, job);
  LaunchEarly(DrawKernel<true>, {rows, kThreads}, device, job);
}

}  // namespace jk
