#include "ops/paged_attention/gpu_split.h"

namespace jk::gpu {
namespace {

constexpr int kThreads = 256;

// One block. Each block of rows gets its share of the `workers`, rounded to the nearest. The
// shares that round to 2 or more therefore add up to at most 4/3 of them.
__global__ void __launch_bounds__(kThreads)
    PlanKernel(const JK_GRID_CONSTANT TiledArgs args, const Splits splits, int workers) {
  __shared__ int pieces, cuts;
  const auto for_blocks = [&](auto body) {
    const int numbers = splits.whole_blocks / unsigned(args.cache.heads);
    for (int number = threadIdx.x; number < numbers; number += kThreads) {
      const int s = args.LastSequence(0, args.AllSequences(), [&](int s) {
        return args.FirstBlockNumber(s, splits.block_rows) <= number;
      });
      body(number, args.NumberedBlock(s, number, 0, splits.block_rows));
    }
  };
  if (threadIdx.x == 0) pieces = cuts = 0;
  long long keys = 0;
  for_blocks([&](int, const QueryBlock& block) { keys += Splits::Keys(block); });
  const float pieces_per_key = float(workers) / Max(BlockReduce<kThreads>(keys, Plus{}), 1LL);

  for_blocks([&](int number, const QueryBlock& block) {
    const int share = Splits::Share(block, pieces_per_key);
    if (share < 2) return;
    const int length =
        CeilDiv(CeilDiv(Splits::Keys(block), Splits::kGrain), share) * Splits::kGrain;
    const int count = CeilDiv(Splits::Keys(block), length), first = atomicAdd(&pieces, count);
    splits.cuts[atomicAdd(&cuts, 1)] = {first, count};
    for (int i = 0; i < count; ++i) {
      const int begin = Splits::FirstKey(block) + i * length;
      splits.pieces[first + i] = {block.sequence, number, begin,
                                  begin + Min(length, block.end - begin)};
    }
  });
  __syncthreads();
  if (threadIdx.x == 0) *splits.totals = {pieces, cuts, pieces_per_key};
}

// A thread to four elements of a row.
template <typename F>
__global__ void __launch_bounds__(kThreads)
    MergeKernel(const JK_GRID_CONSTANT TiledArgs args, const Splits splits) {
  constexpr int kRowThreads = F::kDim / 4;
  const int kv_heads = args.cache.heads, d = threadIdx.x % kRowThreads * 4;
  const int rows = splits.totals->cuts * kv_heads * splits.piece_rows;
  for (int i = (blockIdx.x * kThreads + threadIdx.x) / kRowThreads; i < rows;
       i += gridDim.x * kThreads / kRowThreads) {
    const int row = i % splits.piece_rows, kv_head = i / splits.piece_rows % kv_heads;
    const Splits::Cut cut = splits.cuts[i / splits.piece_rows / kv_heads];
    const Splits::Piece first = splits.pieces[cut.first_piece];
    const QueryBlock block =
        args.NumberedBlock(first.sequence, first.number, kv_head, splits.block_rows);
    if (row >= block.rows) continue;
    Partial<F> sum = SumPartials<F>(0, cut.pieces, 1, d, [&](int piece) {
      return splits.PartialAt<F::kDim>(args, cut.first_piece + piece, kv_head, row);
    });
    const TiledArgs::Row at = args.Locate(block, row);
    sum.Finish(args, at.token, at.head, d);
  }
}

}  // namespace

Splits PlanSplits(const Device& device, const TiledArgs& args, int block_rows) {
  Splits splits = {block_rows, unsigned(args.BlockNumbers(block_rows) * args.cache.heads)};
  if (args.exact || args.plan) return splits;
  // Cuts are not worth it if even the longest block is short beside a multiprocessor's share of
  // them.
  const int64_t longest = Min(args.capacity, args.window),
                share = splits.whole_blocks / Multiprocessors();
  if (longest < 2 * Max<int64_t>(kShortestPiece, share * Splits::kGrain)) return splits;
  int row_floats = kPartialFloats<kWideValueDim>;
  if (!IsWide(args.cache)) {
    VisitHeadDim(args.cache.head_dim,
                 [&](auto dim) { row_floats = kPartialFloats<decltype(dim)::value>; });
  }
  const int piece_rows = Min(block_rows, args.tokens * args.group);
  const int64_t piece_floats = args.cache.heads * piece_rows * row_floats;
  constexpr int kRecordFloats = (sizeof(Splits::Piece) + sizeof(Splits::Cut)) / sizeof(float);
  const int64_t room =
      (args.partial_floats - int{sizeof(Splits::Totals)}) / (piece_floats + kRecordFloats);
  // Two waves of pieces, so that a share that was rounded down is not all that is left at the end.
  const int workers = Min<int64_t>(2 * Multiprocessors() / args.cache.heads, (room - 1) * 3 / 4);
  if (workers < 2) return splits;

  RequireAligned(args.partials);
  splits.most_pieces = workers * 4 / 3 + 1, splits.piece_rows = piece_rows;
  splits.partials = args.partials;
  splits.pieces =
      reinterpret_cast<Splits::Piece*>(args.partials + splits.most_pieces * piece_floats);
  splits.cuts = reinterpret_cast<Splits::Cut*>(splits.pieces + splits.most_pieces);
  splits.totals = reinterpret_cast<Splits::Totals*>(splits.cuts + splits.most_pieces);
  Launch(PlanKernel, {1, kThreads}, device, args, splits, workers);
  return splits;
}

void MergeSplits(const Device& device, const TiledArgs& args, const Splits& splits) {
  if (!splits.totals) return;
  const auto merge = [&](auto format) {
    const unsigned blocks = 2 * Multiprocessors();
    Launch(MergeKernel<decltype(format)>, {blocks, kThreads}, device, args, splits);
  };
  if (!IsWide(args.cache)) return VisitFormat(args, merge);
  VisitFloat(args.dtype, [&](auto type) { merge(WideSums<decltype(type)>{}); });
}

}  // namespace jk::gpu
