// Finds, on the device, which cells of scores the segments and the mask leave visible, and sorts
// the work so that the longest items start first.
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "ops/attention/gpu_sight.h"

namespace jk::gpu {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

// What the kernels here write, for one side.
struct Tables {
  IdRange* id_ranges;  // [batches, row cells]
  uint64_t* words;
  uint8_t* mask_flags;  // [planes, mask heads, row cells, column cells]
  uint8_t* flags;
  ColumnRange* spans;  // [batches, mask heads, blocks]
  Item* items;
};

struct PlanArgs {
  Sight sights[2];
  Tables tables[2];
  int sides;
};

JK_DEVICE int64_t WarpNumber() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; }

// A warp to a cell of tokens.
__global__ void __launch_bounds__(kThreads) IdRangesKernel(const JK_GRID_CONSTANT PlanArgs args) {
  const Sight& sight = args.sights[blockIdx.y];
  const int cells = CeilDiv(sight.rows, kCell), number = WarpNumber();
  if (number / cells >= sight.batches) return;
  const CellIds ids(sight.row_ids, sight.rows, number / cells, number % cells * kCell);
  const int32_t first = ids.of[0], last = ids.of[CellIds::kParts - 1];
  const IdRange range = {WarpReduce(Min(first, last), Least{}),
                         WarpReduce(Max(first, last), Greatest{})};
  if (Lane() == 0) args.tables[blockIdx.y].id_ranges[number] = range;
}

// A warp to a cell of the mask, which becomes a word for each query and a word for each key.
__global__ void __launch_bounds__(kThreads) PackMaskKernel(const JK_GRID_CONSTANT PlanArgs args) {
  constexpr int kParts = CellIds::kParts, kBatch = 16;
  const AttentionMask& mask = args.sights[0].mask;
  const int lengths[2] = {mask.queries, mask.keys};
  const int cells[2] = {CeilDiv(mask.queries, kCell), CeilDiv(mask.keys, kCell)};
  const int64_t matrix = WarpNumber() / cells[1] / cells[0];
  if (matrix >= int64_t{mask.planes} * mask.heads) return;
  const int own[2] = {int(WarpNumber() / cells[1] % cells[0]), int(WarpNumber() % cells[1])};

  // Indices past an end repeat the last, which also spreads a shared axis over the cell.
  uint64_t words[2][kParts] = {};
#pragma unroll 1
  for (int first = 0; first < kCell; first += kBatch) {
    uint8_t bytes[kBatch][kParts];
#pragma unroll
    for (int i = 0; i < kBatch * kParts; ++i) {
      const int query = Min(own[0] * kCell + first + i / kParts, mask.queries - 1);
      const int key = Min(own[1] * kCell + i % kParts * kWarpSize + Lane(), mask.keys - 1);
      bytes[i / kParts][i % kParts] = mask.data[(matrix * mask.queries + query) * mask.keys + key];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      uint64_t row = 0;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        row |= Ballot(bytes[i][part] != 0) << part * kWarpSize;
        words[1][part] |= uint64_t{bytes[i][part] != 0} << (first + i);
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (first + i == part * kWarpSize + Lane()) words[0][part] = row;
      }
    }
  }
  const bool seen = Ballot((words[0][0] | words[0][kParts - 1]) != 0);
  const bool cut = Ballot(~(words[0][0] & words[0][kParts - 1]) != 0);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (side == args.sides) break;
    const Tables& tables = args.tables[side];
    const int across = 1 - side;
    if (Lane() == 0) {
      tables.mask_flags[(matrix * cells[side] + own[side]) * cells[across] + own[across]] =
          !seen ? 0 : kSeen | (cut ? kCutByMask : 0);
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int row = own[side] * kCell + part * kWarpSize + Lane();
      const int64_t at = (matrix * cells[across] + own[across]) * lengths[side] + row;
      if (row < lengths[side]) tables.words[at] = words[side][part];
    }
  }
}

// The flags that the ids give to each lane's cell, if it is `wanted`. The whole warp must call it.
JK_DEVICE uint32_t IdFlags(const PlanArgs& args, int side, int batch, int row, int column,
                           bool wanted) {
  const Sight& sight = args.sights[side];
  const auto range = [&](int of, int first) {
    const int64_t cells = CeilDiv(args.sights[of].rows, kCell);
    return args.tables[of].id_ranges[batch * cells + Min<int64_t>(first / kCell, cells - 1)];
  };
  const IdRange a = range(side, row), b = range(1 - side, column);
  bool seen = a.least == b.least || a.least == b.greatest || a.greatest == b.least ||
              a.greatest == b.greatest;
  // With sorted ids, ranges that overlap almost always share an end. The others are compared.
  uint64_t unsure = Ballot(wanted && !seen && a.least <= b.greatest && b.least <= a.greatest);
  for (; unsure != 0; unsure &= unsure - 1) {
    const int lane = __popcll(~unsure & (unsure - 1));
    const CellIds rows(sight.row_ids, sight.rows, batch, row);
    const CellIds columns(sight.column_ids, sight.columns, batch, Shuffle(column, lane));
    uint64_t matches = 0;
#pragma unroll
    for (int32_t id : rows.of) matches |= columns.Matching(id);
    const bool any = Ballot(matches != 0);
    if (Lane() == lane) seen = any;
  }
  const bool one_id = a.least == a.greatest && b.least == b.greatest;
  return !seen ? 0 : kSeen | (one_id ? 0 : kCutByIds);
}

// A block to a row of the table, and a thread to each cell of columns within the band.
__global__ void __launch_bounds__(kThreads) ClassifyKernel(const JK_GRID_CONSTANT PlanArgs args) {
  const int side = blockIdx.y;
  const Sight& sight = args.sights[side];
  const Tables& tables = args.tables[side];
  const int table = blockIdx.x / sight.Blocks(), batch = table / sight.mask.heads;
  if (batch >= sight.batches) return;
  const int first_row = blockIdx.x % sight.Blocks() * kItemRows;
  const int mask_cells[2] = {CeilDiv(sight.mask_rows, kCell), CeilDiv(sight.mask_columns, kCell)};
  const int64_t matrix = sight.MaskMatrix(sight.mask.Plane(batch), table % sight.mask.heads);
  const auto both = [](uint32_t a, uint32_t b) { return a && b ? a | b : 0; };

  const ColumnRange band = sight.BandSpan(first_row);
  ColumnRange span = {band.end, 0, 0};
  for (int first = band.first; first < band.end; first += kThreads * kCell) {
    const int column = first + threadIdx.x * kCell;
    uint32_t flags = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first_row + i * kCell;
      uint32_t cell = column < band.end ? sight.BandFlags(row, column) : 0;
      if (sight.words && cell) {
        const int64_t line = matrix * mask_cells[0] + Min(row / kCell, mask_cells[0] - 1);
        const int at = Min(column / kCell, mask_cells[1] - 1);
        cell = both(cell, tables.mask_flags[line * mask_cells[1] + at]);
      }
      if (sight.row_ids) cell = both(cell, IdFlags(args, side, batch, row, column, cell));
      flags |= cell << i * kFlagBits;
      span.cells += cell != 0;
    }
    if (column < band.end) {
      tables.flags[int64_t{blockIdx.x} * sight.ColumnCells() + column / kCell] = flags;
    }
    if (flags) span.first = Min(span.first, column), span.end = Min(column + kCell, band.end);
  }
  span = {BlockReduce<kThreads>(span.first, Least{}), BlockReduce<kThreads>(span.end, Greatest{}),
          BlockReduce<kThreads>(span.cells, Plus{})};
  if (threadIdx.x == 0) tables.spans[blockIdx.x] = span;
}

// Sorting all items would put ones together that share no columns, and so waste the L2 cache.
// Instead, heads are taken in sections, each of which still fills the GPU several times.
JK_INLINE int Sections(const Sight& sight) {
  constexpr int kItems = 512;
  return Min(Max(sight.Items() / kItems, 1), sight.batches * sight.heads);
}

// A block to a section. It is a counting sort, by the logarithm of the cost in steps of 1/16.
__global__ void __launch_bounds__(kThreads) SortKernel(const JK_GRID_CONSTANT PlanArgs args) {
  __shared__ int counts[kThreads], ends[kThreads];
  const Sight& sight = args.sights[blockIdx.y];
  const Tables& tables = args.tables[blockIdx.y];
  const int sections = Sections(sight);
  if (blockIdx.x >= sections) return;
  if (blockIdx.x == 0 && threadIdx.x < 2) sight.claims[threadIdx.x] = 0;
  const int64_t all_heads = sight.batches * sight.heads;
  const int first_head = all_heads * blockIdx.x / sections;
  const int heads = all_heads * (blockIdx.x + 1) / sections - first_head;

  const auto for_items = [&](auto body) {
    for (int i = threadIdx.x; i < heads * sight.Blocks(); i += kThreads) {
      const int number = first_head + i % heads;
      const int batch = number / sight.heads, head = number % sight.heads;
      const int first_row = i / heads * kItemRows;
      ColumnRange span = sight.BandSpan(first_row);
      if (sight.flags) {
        const ColumnRange* own =
            tables.spans + sight.TableRow(batch, head * sight.members, first_row);
        span = *own;
        for (int member = 1; sight.mask.heads > 1 && member < sight.members; ++member) {
          const ColumnRange more = own[member * sight.Blocks()];
          span = {Min(span.first, more.first), Max(span.end, more.end),
                  Min(span.cells + more.cells, 1 << 30)};
        }
      }
      const int rank = (BitCast<int>(span.cells + 1.0f) - BitCast<int>(1.0f)) >> 19;
      body(Item{{batch, sight.mask.Plane(batch), head, first_row}, span.first, span.end},
           Max(kThreads - 1 - rank, 0));
    }
  };
  counts[threadIdx.x] = 0;
  __syncthreads();
  for_items([&](Item, int bucket) { atomicAdd(&counts[bucket], 1); });
  __syncthreads();
  int before = first_head * sight.Blocks();
#pragma unroll 16
  for (int bucket = 0; bucket < kThreads; ++bucket) {
    before += bucket < threadIdx.x ? counts[bucket] : 0;
  }
  ends[threadIdx.x] = before;
  __syncthreads();
  for_items([&](Item item, int bucket) { tables.items[atomicAdd(&ends[bucket], 1)] = item; });
}

Sight FromQueries(const DenseAttentionArgs& args) {
  return {args.batches,      args.queries,  args.keys,           args.heads,        1,
          args.lowest,       args.highest,  args.query_segments, args.key_segments, args.mask,
          args.mask.queries, args.mask.keys};
}

Sight FromKeys(const DenseAttentionArgs& args) {
  return {args.batches,        args.keys,     args.queries,   args.kv_heads,
          args.group,          -args.highest, -args.lowest,   args.key_segments,
          args.query_segments, args.mask,     args.mask.keys, args.mask.queries};
}

}  // namespace

Sights Plan(const Device& device, const DenseAttentionArgs& args, int sides, Scratch& scratch) {
  PlanArgs plan = {{FromQueries(args), FromKeys(args)}, {}, sides};
  const int64_t matrices = int64_t{args.mask.planes} * args.mask.heads;
  const int64_t mask_cells =
      matrices * CeilDiv(args.mask.queries, kCell) * CeilDiv(args.mask.keys, kCell);
  const bool classified = args.query_segments || args.mask.data;
  int64_t id_cells = 0, table_rows = 0, sections = 0;
  for (int side = 0; side < 2; ++side) {
    Sight& sight = plan.sights[side];
    Tables& tables = plan.tables[side];
    if (args.query_segments) {
      const int64_t cells = int64_t{args.batches} * CeilDiv(sight.rows, kCell);
      tables.id_ranges = scratch.Take<IdRange>(cells);
      id_cells = Max(id_cells, cells);
    }
    if (side == sides) break;
    if (args.mask.data) {
      const int64_t words = matrices * CeilDiv(sight.mask_columns, kCell) * sight.mask_rows;
      sight.words = tables.words = scratch.Take<uint64_t>(words);
      tables.mask_flags = scratch.Take<uint8_t>(mask_cells);
    }
    if (classified) {
      const int64_t rows = int64_t{args.batches} * args.mask.heads * sight.Blocks();
      sight.flags = tables.flags = scratch.Take<uint8_t>(rows * sight.ColumnCells());
      tables.spans = scratch.Take<ColumnRange>(rows);
      table_rows = Max(table_rows, rows);
    }
    sight.items = tables.items = scratch.Take<Item>(sight.Items());
    sight.claims = scratch.Take<unsigned>(2);
    sections = Max<int64_t>(sections, Sections(sight));
  }
  Launch(IdRangesKernel, {dim3(Blocks(id_cells, kWarps), 2), kThreads}, device, plan);
  if (args.mask.data) Launch(PackMaskKernel, {Blocks(mask_cells, kWarps), kThreads}, device, plan);
  Launch(ClassifyKernel, {dim3(Blocks(table_rows, 1), sides), kThreads}, device, plan);
  Launch(SortKernel, {dim3(sections, sides), kThreads}, device, plan);
  return {{plan.sights[0], plan.sights[1]}};
}

}  // namespace jk::gpu
