// The sizes by which dense attention's GPU kernels cut up their work. Python sizes scratch by them.
#pragma once

#include <cstdint>

namespace jk::gpu {

// Scores are classed as hidden, cut or clear in square cells. A work item has two cells of rows.
inline constexpr int kCell = 64, kItemRows = 2 * kCell;

// The columns, from `first` up to `end`, within which some rows see anything.
struct ColumnRange {
  int first, end;
  int cells;  // how many cells they see, which is what the rows cost
};

// Where an item's rows are.
struct Place {
  int batch, mask_plane, head, first_row;
};

struct Item : Place {
  int first_column, end_column;
};

// The least and the greatest of a cell's segment ids.
struct IdRange {
  int32_t least, greatest;
};

// What a query adds to the backward passes: P = 2^(Z log₂e - base), Z_grad = P (P_grad - shift).
// The queries' pass writes these for the keys' pass.
struct alignas(16) CellStatistics {
  float bases[kCell], shifts[kCell];
};

// Each array in the scratch starts at a multiple of this.
inline constexpr int kScratchAlignment = 256;

}  // namespace jk::gpu
