// Decode's schedule. The keys of all sequences, laid end to end, are cut into equal shares, one for
// each worker; a worker is a block for each KV head. Every block finds its share from the lengths,
// so the split needs no plan from the host. A second kernel merges the sequences that were cut.
//
// S says how a block attends to a piece of a sequence. S::Attend(args, block, shared) takes up to
// S::kRows rows, and after a barrier S::Read(shared, row, d) gives their Partial<S::Sums>.
#pragma once

#include "ops/paged_attention/gpu_partial.h"

namespace jk::gpu::decode {

inline constexpr int kUnit = 64;      // keys, the grain of a share
inline constexpr int kStartCost = 1;  // what starting on a sequence costs, in units

// Where the pieces of a cut sequence are. Worker w keeps its first piece, if that continues a
// sequence, in partial 0, and a piece that starts a sequence in partial 1.
struct alignas(16) Cut {
  int token, queries, first_worker, pieces;
};

// A row of scratch is a Cut, then [2, decode_queries, heads] partials.
inline constexpr int kCutFloats = sizeof(Cut) / sizeof(float);
static_assert(kCutFloats == kPartialPadding);

JK_DEVICE Cut& CutAt(const TiledArgs& args, int row) {
  return *reinterpret_cast<Cut*>(args.scratch + row * args.scratch_floats);
}

template <int kDim>
JK_DEVICE float* PartialAt(const TiledArgs& args, int worker, bool starts_sequence, int row) {
  row += starts_sequence ? args.decode_queries * args.heads : 0;
  return args.scratch + worker * args.scratch_floats + kCutFloats +
         int64_t{row} * kPartialFloats<kDim>;
}

// Tiles start at multiples of 16 keys, wherever a window does.
JK_DEVICE int FirstTileKey(const TiledArgs& args, const Sequence& sequence) {
  return args.FirstKey(sequence.first_token, sequence.length - sequence.queries) / kTile * kTile;
}

JK_DEVICE int Units(const TiledArgs& args, const Sequence& sequence) {
  if (!args.Decodes(sequence)) return 1;
  return Max(CeilDiv(sequence.length - FirstTileKey(args, sequence), kUnit), 1);
}

// A worker's units, and the first sequence that they touch.
struct Share {
  int size, begin, end;
  int sequence = 0, sequence_start = 0;

  JK_DEVICE Share(const TiledArgs& args, int worker, int workers) {
    const int count = args.AllSequences(), lane = Lane();
    const auto cost = [&](int s) {
      return s < count ? Units(args, args.Describe(s)) + kStartCost : 0;
    };
    int total = 0;
#pragma unroll 2
    for (int s = lane; s < count; s += kWarpSize) total += cost(s);
    total = WarpReduce(total, Plus{});
    size = CeilDiv(total, workers);
    begin = Min(worker * size, total), end = Min(begin + size, total);

    for (int passed = kWarpSize; count > 1 && passed == kWarpSize && sequence < count;) {
      int through = cost(sequence + lane);
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const int earlier = Shuffle(through, Max(lane - step, 0));
        if (lane >= step) through += earlier;
      }
      passed = __builtin_popcountll(Ballot(sequence_start + through <= begin));
      const int skipped = Shuffle(through, Max(passed - 1, 0));
      if (passed > 0) sequence += passed, sequence_start += skipped;
    }
  }
};

// With few sequences each has a Cut. Otherwise each worker has one, for its last sequence.
JK_INLINE bool CutsBySequence(const TiledArgs& args, int workers) {
  return args.AllSequences() <= workers;
}

template <typename S, bool kOneQuery = false>
JK_DEVICE void DecodeShare(TiledArgs args, char* shared) {
  using F = typename S::Sums;
  // What is known when compiling leaves no tests on the way to the first key.
  args.table_starts = args.first_keys = nullptr;
  if (kOneQuery) args.starts = nullptr, args.decode_queries = 1;
  const int worker = blockIdx.z, workers = gridDim.z;
  const bool keeps_cuts = blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0;
  const bool by_sequence = CutsBySequence(args, workers);
  AdmitNextKernel();
  const Share share(args, worker, workers);
  if (keeps_cuts && !by_sequence) AwaitEarlierKernels(), CutAt(args, worker) = {};

  for (int s = share.sequence, start = share.sequence_start; start < share.end; ++s) {
    const Sequence sequence = args.Describe(s);
    const int units = Units(args, sequence);
    const int first = Max(share.begin - start, 0), last = Min(share.end - start, units);
    const bool whole = first == 0 && last == units;
    const bool has_work = first < last && args.Decodes(sequence);
    const auto note_cut = [&, pieces = (start + units - 1) / share.size - worker + 1] {
      if (!keeps_cuts || first != 0 || (whole && !by_sequence)) return;
      AwaitEarlierKernels();
      CutAt(args, by_sequence ? s : worker) = {sequence.first_token, sequence.queries, worker,
                                               pieces};
    };
    start += units + kStartCost;
    if (!has_work) {
      note_cut();
      continue;
    }

    QueryBlock block = args.Block(s, sequence, blockIdx.y, blockIdx.x * S::kRows, S::kRows);
    const int origin = FirstTileKey(args, sequence);
    block.begin = Max(block.begin, origin + first * kUnit);
    block.end = Min(block.end, origin + last * kUnit);
    block.clear_begin = Max(block.clear_begin, block.begin);
    block.clear_end = Min(block.clear_end, block.end);
    S::Attend(args, block, shared);
    note_cut();
    __syncthreads();

#pragma unroll 1
    for (int i = threadIdx.x * 4; i < block.rows * F::kDim; i += S::kThreads * 4) {
      const int row = i / F::kDim, d = i % F::kDim;
      Partial<F> sum = S::Read(shared, row, d);
      const TiledArgs::Row at = args.Locate(block, row);
      if (whole) {
        sum.Finish(args, at.token, at.head, d);
      } else {
        const int own = at.index - sequence.first_token * args.heads;
        sum.Write(PartialAt<F::kDim>(args, worker, first == 0, own), d);
      }
    }
    __syncthreads();
  }
}

template <typename S, bool kOneQuery = false>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    DecodeKernel(const JK_GRID_CONSTANT TiledArgs args) {
  DecodeShare<S, kOneQuery>(args, DynamicShared<char>());
}

inline constexpr int kMergeThreads = 256;

// A team has a thread for every four elements of a row. `teams` of them, a power of two, share the
// pieces of each row.
template <typename F>
__global__ void __launch_bounds__(kMergeThreads)
    MergeKernel(const JK_GRID_CONSTANT TiledArgs args, int teams) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  const Cut cut = CutAt(args, blockIdx.y);
  if (cut.pieces <= 1) return;
  const int d = threadIdx.x * 4, team = threadIdx.y;
  float* rows = DynamicShared<float>() + threadIdx.z * teams * kPartialFloats<F::kDim>;
#pragma unroll 1
  for (int first = blockIdx.x * blockDim.z; first < cut.queries * args.heads;
       first += gridDim.x * blockDim.z) {
    const int row = first + threadIdx.z, pieces = row < cut.queries * args.heads ? cut.pieces : 0;
    Partial<F> sum = SumPartials<F>(team, pieces, teams, d, [&](int piece) {
      return PartialAt<F::kDim>(args, cut.first_worker + piece, piece == 0, row);
    });
    if (teams > 1) {
      __syncthreads();
      sum.Write(rows + team * kPartialFloats<F::kDim>, d);
      __syncthreads();
    }
    if (team > 0 || pieces == 0) continue;
    for (int other = 1; other < teams; ++other) {
      sum.Add(Partial<F>::Read(rows + other * kPartialFloats<F::kDim>, d));
    }
    const int query = cut.queries > 1 ? row / args.heads : 0;
    sum.Finish(args, cut.token + query, row - query * args.heads, d);
  }
}

template <typename F>
void LaunchMerge(const Device& device, const TiledArgs& args, unsigned workers) {
  constexpr unsigned kTeamThreads = F::kDim / 4, kTeamsPerBlock = kMergeThreads / kTeamThreads;
  const unsigned cuts = Min<unsigned>(args.AllSequences(), workers);
  // Few sequences are cut into many pieces each, and many into few.
  const unsigned teams = Min<unsigned>(NextPowerOfTwo(CeilDiv(workers, 8 * cuts)), kTeamsPerBlock);
  const dim3 block(kTeamThreads, teams, kTeamsPerBlock / teams);
  // Blocks that find nothing to merge still take time to start.
  const dim3 grid(Min<unsigned>(CeilDiv(args.decode_queries * args.heads, block.z),
                                CeilDiv(4 * Multiprocessors(), cuts)),
                  cuts);
  LaunchEarly(MergeKernel<F>,
              {grid, block, kTeamsPerBlock * kPartialFloats<F::kDim> * sizeof(float)}, device, args,
              int(teams));
}

template <typename S>
void LaunchDecode(const Device& device, const TiledArgs& args,
                  void (*kernel)(TiledArgs) = DecodeKernel<S>) {
  using F = typename S::Sums;
  Require(!args.table_starts && !args.first_keys, "decode takes no packed sequences");
  Require(args.scratch_floats >= kCutFloats + int64_t{2} * args.decode_queries * args.heads *
                                                  kPartialFloats<F::kDim> &&
              args.scratch_floats % 4 == 0 && Aligned(args.scratch),
          "scratch does not fit the decode kernel");
  Require(int64_t{args.AllSequences()} * (args.capacity / kUnit + 2 + kStartCost) < 1 << 30,
          "block_tables is too large");
  const unsigned row_tiles = CeilDiv(args.group, S::kRows), kv_heads = args.cache.heads;
  unsigned resident = ResidentBlocks(kernel, S::kThreads, S::kBytes);
  // While kernels overlap, a multiprocessor never gets to turn shared memory back into L1 cache,
  // which the products that follow need for their loads in flight.
  constexpr int kBudget = Max<int>(160 * 1024, S::kBytes + 4096);
  if (device.follows_kernel)
    resident = Min<unsigned>(resident, kBudget / S::kBytes * Multiprocessors());
  unsigned workers = Min<int64_t>(Max(resident / (row_tiles * kv_heads), 1u), args.scratch_rows);
  // A cut of many rows is costly. A few workers fewer spare sequences of like lengths most cuts.
  const unsigned odd = workers % args.AllSequences();
  if (S::kRows >= 4 * kTile && odd <= workers / 16) workers -= odd;
  LaunchEarly(kernel, {dim3(row_tiles, kv_heads, workers), S::kThreads, S::kBytes, kBudget}, device,
              args);
  if (workers > 1 && args.capacity > kUnit) LaunchMerge<F>(device, args, workers);
}

}  // namespace jk::gpu::decode
