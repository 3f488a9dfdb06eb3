// Which scores dense attention computes. A pass holds a block of rows, and walks along the columns
// that they see. The rows are queries and the columns keys, or the reverse for the keys' gradients.
#pragma once

#include "gpu/mma.h"
#include "ops/attention/attention.h"
#include "ops/attention/gpu_layout.h"

namespace jk::gpu {

// A cell's flags. It is hidden with none, and clear with kSeen alone.
enum CellFlag : uint32_t { kSeen = 1, kCutByBand = 2, kCutByIds = 4, kCutByMask = 8 };
inline constexpr int kFlagBits = 4;
inline constexpr uint32_t kAllFlags = 15;

// The segment ids of kCell neighbouring tokens, spread over a warp.
struct CellIds {
  static constexpr int kParts = kCell / kWarpSize;
  int32_t of[kParts];

  // Past the last of the `length` tokens, it repeats that one's.
  JK_DEVICE CellIds(const int32_t* ids, int length, int batch, int first) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      of[i] = ids[int64_t{batch} * length + Min(first + i * kWarpSize + Lane(), length - 1)];
    }
  }

  // A bit for each token that has this lane's id. It takes a round for each distinct id.
  JK_DEVICE uint64_t Matching(int32_t own) const {
    uint64_t word = 0;
    for (uint64_t waiting = Ballot(true); waiting != 0;) {
      const int32_t id = Shuffle(own, __popcll(~waiting & (waiting - 1)));
      uint64_t equal = 0;
#pragma unroll
      for (int i = 0; i < kParts; ++i) equal |= Ballot(of[i] == id) << i * kWarpSize;
      if (own == id) word = equal;
      waiting &= ~Ballot(own == id);
    }
    return word;
  }
};

// Which of a lane's elements are visible, in 16 rows of up to kCell columns.
struct Visibility {
  uint32_t rows[kLaneRows];

  // `column` counts from the lane's first, as ForElements gives it.
  JK_DEVICE bool Has(int slot, int column) const {
    return rows[slot] >> (column % 32 + column / 32 * 4) & 1;
  }
};

struct Sight {
  int batches, rows, columns;
  // The heads of the rows. Each walks along `members` query heads: one, or a KV head's group.
  int heads, members;
  int lowest, highest;  // of column - row
  const int32_t *row_ids, *column_ids;
  // The mask as bits: [planes, heads, column cells, rows]. A shared axis has one element.
  AttentionMask mask;
  int mask_rows, mask_columns;
  const uint64_t* words;
  // With ids or a mask, the flags of an item's two cells: [batches, mask heads, blocks, cells].
  const uint8_t* flags;

  // The work, in the order in which to start it, and counters at 0 with which to claim it.
  const Item* items;
  unsigned* claims;

  JK_INLINE int Blocks() const { return CeilDiv(rows, kItemRows); }
  JK_INLINE int ColumnCells() const { return CeilDiv(columns, kCell); }
  JK_INLINE int Items() const { return batches * heads * Blocks(); }

  JK_DEVICE int64_t TableRow(int batch, int query_head, int first_row) const {
    const int64_t table = int64_t{batch} * mask.heads + (mask.heads > 1 ? query_head : 0);
    return table * Blocks() + first_row / kItemRows;
  }

  JK_DEVICE int64_t MaskMatrix(int plane, int query_head) const {
    return int64_t{plane} * mask.heads + (mask.heads > 1 ? query_head : 0);
  }

  // What the band leaves to the item that starts at `first_row`.
  JK_DEVICE ColumnRange BandSpan(int first_row) const {
    const int first = Max(first_row + lowest, 0) / kCell * kCell;
    const int end = Max(Min(Min(first_row + kItemRows, rows) + highest, columns), first);
    return {first, end, 2 * CeilDiv(end - first, kCell)};
  }

  JK_DEVICE uint32_t BandFlags(int first_row, int first_column) const {
    const int last_row = Min(first_row + kCell, rows) - 1, last_column = first_column + kCell - 1;
    if (last_row < first_row || first_column - last_row > highest ||
        Min(last_column, columns - 1) - first_row < lowest) {
      return 0;
    }
    const bool cut = first_column - last_row < lowest || last_column - first_row > highest ||
                     last_column >= columns;
    return cut ? kSeen | kCutByBand : kSeen;
  }

  // The flags of both of an item's cells at `column`, the first in the low bits.
  JK_DEVICE uint32_t Flags(const Item& item, int query_head, int column) const {
    if (column < item.first_column || column >= item.end_column) return 0;
    if (flags) {
      const int64_t row = TableRow(item.batch, query_head, item.first_row);
      return flags[row * ColumnCells() + column / kCell];
    }
    const int first = column & -kCell, lead = first - item.first_row;
    if (lead - kItemRows >= lowest && lead + kCell <= highest && first + kCell <= columns &&
        item.first_row + kCell < rows) {
      return kSeen | kSeen << kFlagBits;  // as most cells are
    }
    return BandFlags(item.first_row, first) | BandFlags(item.first_row + kCell, first) << kFlagBits;
  }

  // Of the 16 rows from `first_row`, in a cell with these flags. The whole warp must call it.
  JK_DEVICE Visibility Visible(const Place& place, int query_head, int first_row, int first_column,
                               uint32_t cell) const {
    uint64_t word[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const auto below = [&](int column) {
        const int count = Max(column - first_column, 0);
        return count < kCell ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
      };
      const int row = first_row + TileRow(r);
      word[r] = cell ? below(Min(row + highest + 1, columns)) & ~below(row + lowest) : 0;
    }
    if (cell & kCutByMask) {
      const int64_t cells = CeilDiv(mask_columns, kCell);
      const int64_t own = Min<int64_t>(first_column / kCell, cells - 1);
      const uint64_t* cell_words =
          words + (MaskMatrix(place.mask_plane, query_head) * cells + own) * mask_rows;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        word[r] &= cell_words[Min(first_row + TileRow(r), mask_rows - 1)] >> first_column % kCell;
      }
    }
    if (cell & kCutByIds) {
      const CellIds ids(column_ids, columns, place.batch, first_column);
      int32_t own[kLaneRows];
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        own[r] = row_ids[int64_t{place.batch} * rows + Min(first_row + TileRow(r), rows - 1)];
      }
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) word[r] &= ids.Matching(own[r]);
    }
    // A lane has few of each byte's columns, so both halves of its word fit in one register.
    constexpr uint32_t kOwn = kWarpSize == 32 ? 0x03030303 : 0x000f000f;
    Visibility visible;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const uint64_t own = word[r] >> TileColumn(0);
      visible.rows[r] = (own & kOwn) | (own >> 32 & kOwn) << 4;
    }
    return visible;
  }
};

// One turn of a pass: up to two cells of columns, of one query head.
struct Step {
  int column, query_head;
  uint32_t flags;  // a byte for each cell of columns, as Sight::Flags gives it

  JK_DEVICE uint32_t Cell(int row_cell, int column_cell = 0) const {
    return flags >> (8 * column_cell + kFlagBits * row_cell) & kAllFlags;
  }
};

// The steps of an item that see anything. They lie at multiples of kColumns and come in rising
// order, so the order of a row's sums does not depend on the other rows or on the schedule.
template <int kColumns>
class Walk {
 public:
  JK_DEVICE explicit Walk(const Item& item)
      : item_(item), column_(item.first_column / kColumns * kColumns) {}

  // Steps with none of the `wanted` flags are passed over. At the end, it gives one with no flags.
  JK_DEVICE Step Next(const Sight& sight, uint32_t wanted = ~0u) {
    while (column_ < item_.end_column) {
      Step step = {column_, item_.head * sight.members + member_, 0};
#pragma unroll
      for (int i = 0; i < CeilDiv(kColumns, kCell); ++i) {
        step.flags |= sight.Flags(item_, step.query_head, column_ + i * kCell) << 8 * i;
      }
      if (++member_ == sight.members) member_ = 0, column_ += kColumns;
      if (step.flags & wanted) return step;
    }
    return {0, item_.head * sight.members, 0};
  }

 private:
  const Item item_;
  int column_, member_ = 0;
};

// Hands out the arrays of a call's scratch.
class Scratch {
 public:
  explicit Scratch(const DenseAttentionArgs& args)
      : next_(reinterpret_cast<uintptr_t>(args.scratch)), end_(next_ + args.scratch_bytes) {}

  template <typename T>
  T* Take(int64_t count) {
    const uintptr_t start = CeilDiv(next_, kScratchAlignment) * kScratchAlignment;
    next_ = start + count * sizeof(T);
    Require(next_ <= end_, "the scratch is too small");
    return reinterpret_cast<T*>(start);
  }

 private:
  uintptr_t next_, end_;
};

struct Sights {
  Sight of[2];  // from the queries, and from the keys
};

// Launches the kernels that fill in the tables and items of the first `sides` sights.
Sights Plan(const Device& device, const DenseAttentionArgs& args, int sides, Scratch& scratch);

}  // namespace jk::gpu
