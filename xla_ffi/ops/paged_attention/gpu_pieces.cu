// Decode by the pieces of attention/pieces.h. One call lists them, which serves every layer. In
// another, each warp takes its share of the list, and a second kernel adds up each row's pieces.
//
// Where neighbouring sequences have a piece on the same pages, as the samples of a prompt do, their
// queries become the rows of one tile, and the pages are read once.
#include "attention/gpu_pages.h"
#include "attention/gpu_warp.h"
#include "ops/paged_attention/gpu.h"
#include "ops/paged_attention/gpu_partial.h"

namespace jk::gpu {
namespace {

// One piece of `sharers` sequences, of which this is the first.
struct alignas(16) Work {
  int sequence, sharers, piece;
};

static_assert(sizeof(Work) == kPieceRecordBytes);

// The plan is the number of works, in the room of one, and then the works.
struct Plan {
  int pieces;  // that a sequence can have
  int most_works;
  unsigned* count;
  Work* works;

  explicit Plan(const AttentionArgs& args)
      : pieces(KeyPiece::Holding(Max(args.capacity - 1, 0)).number + 1),
        count(static_cast<unsigned*>(args.plan)),
        works(static_cast<Work*>(args.plan) + 1) {
    const int64_t most = int64_t{args.AllSequences()} * pieces;
    Require(most * args.decode_queries * args.heads < kMaxAttentionIndex,
            "block_tables is too large");
    Require((1 + most) * kPieceRecordBytes <= args.plan_bytes && Aligned(args.plan),
            "the plan of the pieces is too small");
    most_works = most;
  }

  // `args.partials` is [KV heads, pieces, all sequences' rows] of partial rows.
  template <int kDim>
  JK_DEVICE float* PartialAt(const TiledArgs& args, int sequence, int kv_head, int piece,
                             int row) const {
    const int rows = args.decode_queries * args.group;
    const int index = ((kv_head * pieces + piece) * args.AllSequences() + sequence) * rows + row;
    return args.partials + int64_t{index} * kPartialFloats<kDim>;
  }
};

// The pieces from `first` up to `end` that a sequence's queries see. An empty one still has one.
struct Seen {
  int first = 0, end = 0, first_key = 0;

  JK_DEVICE Seen(const TiledArgs& args, const Sequence& sequence) {
    if (!args.Decodes(sequence)) return;
    first_key = args.FirstKey(sequence.first_token, sequence.length - sequence.queries);
    first = KeyPiece::Holding(first_key).number;
    end = KeyPiece::Holding(Max(sequence.length - 1, 0)).number + 1;
  }
};

JK_DEVICE int MostSharers(const TiledArgs& args) { return Max(kTile / args.group, 1); }

constexpr int kPlanThreads = 1024, kPlanWarps = kPlanThreads / kWarpSize;

// A bit for each lane's sequence: whether it sees a piece, and on the pages of the one before it.
struct Users {
  uint64_t seeing, following;
};

JK_DEVICE Users FindUsers(const TiledArgs& args, int s, const Sequence& sequence, KeyPiece piece) {
  const Seen seen(args, sequence);
  const uint64_t seeing = Ballot(seen.first <= piece.number && piece.number < seen.end);
  // Rows in one tile cannot have masks of their own.
  const bool may_share = args.may_share && !args.starts && 2 * args.group <= kTile;
  const bool sees_all =
      may_share && seen.first_key <= piece.begin && sequence.length - piece.begin >= piece.keys;
  const uint64_t whole = Ballot(sees_all);
  uint64_t following = whole & whole << 1;
  if (following == 0) return {seeing, 0};

  constexpr int kLoads = 8;
  const int last = args.by_page_size.Quotient(piece.begin + piece.keys - 1);
#pragma unroll 1
  for (int first = args.by_page_size.Quotient(piece.begin); following && first <= last;
       first += kLoads) {
    int pages[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) pages[i] = sees_all ? args.PageOf(s, Min(first + i, last)) : 0;
    bool same = true;
#pragma unroll
    for (int page : pages) same &= page == Shuffle(page, Max(Lane() - 1, 0));
    following &= Ballot(same);
  }
  return {seeing, following};
}

// One block. A warp takes one piece of its lanes' sequences at a time. The last pieces, which are
// the longest, come first.
__global__ void __launch_bounds__(kPlanThreads)
    PlanKernel(const JK_GRID_CONSTANT TiledArgs args, const Plan plan) {
  __shared__ unsigned count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const int teams = CeilDiv(args.AllSequences(), kWarpSize);
  const int lane = Lane(), most_sharers = MostSharers(args);
#pragma unroll 1
  for (int task = threadIdx.x / kWarpSize; task < teams * plan.pieces; task += kPlanWarps) {
    const int s = task % teams * kWarpSize + lane, piece = plan.pieces - 1 - task / teams;
    const Sequence sequence = s < args.AllSequences() ? args.Describe(s) : Sequence{};
    const Users users = FindUsers(args, s, sequence, KeyPiece::Numbered(piece));
    if (users.seeing == 0) continue;
    const auto follows = [&](int other) {
      return other < kWarpSize && users.following >> other & 1;
    };
    int before = 0, sharers = 1;
    while (follows(lane - before)) ++before;
    while (sharers < most_sharers && follows(lane + sharers)) ++sharers;
    const bool leads = users.seeing >> lane & 1 && before % most_sharers == 0;
    const uint64_t leaders = Ballot(leads);
    const unsigned start =
        Shuffle(lane == 0 ? atomicAdd(&count, unsigned(__popcll(leaders))) : 0, 0);
    const int place = __popcll(leaders & ((uint64_t{1} << lane) - 1));
    if (leads) plan.works[start + place] = {s, sharers, piece};
  }
  __syncthreads();
  if (threadIdx.x == 0) *plan.count = count;
}

template <typename F>
struct Shape {
  using Attention = WarpAttention<F, 1, kExactKeyTiles<F>>;
  using Queries = SharedMatrix<typename F::Operand, kTile, F::kDim>;
  static constexpr int kKeys = Attention::kKeys, kTileBytes = Attention::Rows::kBytes;
  static constexpr int kBytes = Queries::kBytes + 2 * kTileBytes;
};

// It has no rows if the plan is not one of these sequences.
JK_DEVICE QueryBlock BlockOf(const TiledArgs& args, const Plan& plan, Work work, int kv_head,
                             int first_row) {
  const int most_sharers = args.starts ? 1 : MostSharers(args);
  if (!InRange(work.piece, plan.pieces) || !InRange(work.sharers - 1, most_sharers) ||
      !InRange(work.sequence, args.AllSequences() - work.sharers + 1)) {
    return {};
  }
  const Sequence sequence = args.Describe(work.sequence);
  if (!args.Decodes(sequence)) return {};
  QueryBlock block = args.Block(work.sequence, sequence, kv_head, first_row, kTile);
  const KeyPiece piece = KeyPiece::Numbered(work.piece);
  block.begin = Max(block.begin, piece.begin), block.end = piece.End(block.end);
  block.clear_end = Min(block.clear_end, block.end), block.rows *= work.sharers;
  return block;
}

// A piece for one KV head and one tile of rows, and where its result goes.
struct Task {
  QueryBlock block;
  float* partials;
};

// A block's share of the tasks, in turn. It looks each up while the one before is at work.
template <int kDim>
class Tasks {
  const TiledArgs& args_;
  const Plan& plan_;
  const Divisor &parts_, &row_tiles_;
  unsigned count_, next_;
  Work work_;

  JK_DEVICE void LookUp() { work_ = next_ < count_ ? plan_.works[parts_.Quotient(next_)] : Work{}; }

 public:
  JK_DEVICE Tasks(const TiledArgs& args, const Plan& plan, const Divisor& parts,
                  const Divisor& row_tiles)
      : args_(args), plan_(plan), parts_(parts), row_tiles_(row_tiles), next_(blockIdx.x) {
    count_ = Min<unsigned>(*plan.count, plan.most_works) * parts.value;
    LookUp();
  }

  // After the last, one with no rows.
  JK_DEVICE Task Next() {
    Task task = {};
#pragma unroll 1
    while (task.block.rows == 0 && next_ < count_) {
      const int part = next_ - parts_.Quotient(next_) * parts_.value;
      const int kv_head = row_tiles_.Quotient(part);
      const int first_row = (part - kv_head * row_tiles_.value) * kTile;
      task = {BlockOf(args_, plan_, work_, kv_head, first_row),
              plan_.PartialAt<kDim>(args_, work_.sequence, kv_head, work_.piece, first_row)};
      next_ += gridDim.x, LookUp();
    }
    return task;
  }
};

// A block is one warp. The next keys arrive during the softmax and P·V, and the next values during
// Q·Kᵀ, also where they are the next task's.
template <typename F>
__global__ void __launch_bounds__(kWarpSize)
    PiecesKernel(const JK_GRID_CONSTANT TiledArgs args, const JK_GRID_CONSTANT Plan plan,
                 const JK_GRID_CONSTANT Divisor parts, const JK_GRID_CONSTANT Divisor row_tiles) {
  using S = Shape<F>;
  AdmitNextKernel();
  Tasks<F::kDim> tasks(args, plan, parts, row_tiles);
  Task coming = tasks.Next();  // whose keys are being read
  // See CopyReadOnceAsync for why the start must not look constant.
  const typename S::Queries q{DynamicShared<char>() + Shuffle(0, Lane())};
  char *keys = q.data + S::Queries::kBytes, *values = keys + S::kTileBytes;
  PageReader<typename F::Stored, F::kDim, S::kKeys, kWarpSize, true> reader(args, coming.block,
                                                                            Lane());
  const auto first_key = [&] { return coming.block.begin / S::kKeys * S::kKeys; };
  reader.Seek(first_key());
  AwaitEarlierKernels();
  if (coming.block.rows == 0) return;
  CopyQueries<kWarpSize>(args, coming.block, Lane(), q);
  reader.CopyKeys(keys), CommitCopies();
  reader.CopyValues(values), CommitCopies();
#pragma unroll 1
  while (coming.block.rows > 0) {
    const Task task = coming;
    const QueryBlock& block = task.block;
    typename S::Attention attention;
    attention.Start(args, block, nullptr);
    bool is_last = false;
#pragma unroll 1
    for (int key = first_key(); !is_last; key += S::kKeys) {
      is_last = key + S::kKeys >= block.end;
      if (is_last) coming = tasks.Next();
      reader.Seek(is_last ? first_key() : key + S::kKeys);
      WaitForCopies<1>(), SyncWarp();
      attention.MultiplyKeys(args, q, keys);
      SyncWarp();
      if (coming.block.rows > 0) {
        if (is_last) CopyQueries<kWarpSize>(args, coming.block, Lane(), q);
        reader.CopyKeys(keys);
      }
      CommitCopies();
      attention.Softmax(args, block, 0, key);
      WaitForCopies<1>(), SyncWarp();
      attention.MultiplyValues(args, values);
      SyncWarp();
      if (coming.block.rows > 0) reader.CopyValues(values);
      CommitCopies();
    }
    if (args.starts && block.rows > args.group)
      MarkSpoiltRows(attention.softmax[0], attention.out[0]);
    StorePartialRows<F>(task.partials, block.rows, attention.softmax[0], attention.out[0]);
  }
}

constexpr int kMergeThreads = 128;

// A thread to four elements of a row.
template <typename F>
__global__ void __launch_bounds__(kMergeThreads)
    MergeKernel(const JK_GRID_CONSTANT TiledArgs args, const Plan plan) {
  constexpr int kRowThreads = F::kDim / 4;
  AdmitNextKernel();
  const int rows = args.decode_queries * args.heads, d = threadIdx.x % kRowThreads * 4;
  const int index = blockIdx.x * (kMergeThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const int s = index / rows, query = index % rows / args.heads, head = index % args.heads;
  const Sequence sequence = s < args.AllSequences() ? args.Describe(s) : Sequence{};
  const Seen seen(args, sequence);
  AwaitEarlierKernels();
  if (query >= sequence.queries || seen.end == 0) return;
  const int kv_head = args.by_group.Quotient(head), row = (query - kv_head) * args.group + head;
  Partial<F> sum = SumPartials<F>(seen.first, seen.end, 1, d, [&](int piece) {
    return plan.PartialAt<F::kDim>(args, s, kv_head, piece, row);
  });
  sum.Finish(args, sequence.first_token + query, head, d);
}

template <typename F>
void LaunchPieces(const Device& device, const TiledArgs& args) {
  const Plan plan(args);
  const int64_t rows = int64_t{args.AllSequences()} * args.decode_queries * args.heads;
  Require(
      rows * plan.pieces * kPartialFloats<F::kDim> <= args.partial_floats && Aligned(args.partials),
      "partials is too small");
  const Divisor row_tiles(CeilDiv(args.group, kTile)), parts(args.cache.heads * row_tiles.value);
  // A few waves of blocks end more evenly than one. More would often be empty, which takes time.
  const int64_t resident = ResidentBlocks(PiecesKernel<F>, kWarpSize, Shape<F>::kBytes);
  const unsigned blocks = Min(4 * resident, int64_t{plan.most_works} * parts.value);
  LaunchEarly(PiecesKernel<F>, {blocks, kWarpSize, Shape<F>::kBytes}, device, args, plan, parts,
              row_tiles);
  LaunchEarly(MergeKernel<F>, {Blocks(rows * (F::kDim / 4), kMergeThreads), kMergeThreads}, device,
              args, plan);
}

}  // namespace

void DecodeByPieces(const Device& device, const TiledArgs& args) {
  VisitExactFormat(args, [&](auto format) { LaunchPieces<decltype(format)>(device, args); });
}

}  // namespace jk::gpu

void jk::PlanPieces(const Device& device, const AttentionArgs& args) {
  using namespace gpu;
  Launch(PlanKernel, {1, kPlanThreads}, device, ForTiles(args), Plan(args));
}
