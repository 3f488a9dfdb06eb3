// Lists rows group by group, for the products of gemm/args.h.
#pragma once

#include "gemm/args.h"

namespace jk {

inline constexpr int kCpuGroupRows = 1152;  // The CPU's scratch holds so many rows at a time.

// A stable sort of the rows by their ids. A row whose id is out of range belongs to no group.
struct GroupRowsArgs {
  int32_t groups, rows;
  const int32_t* ids;
  int32_t *order, *starts;

  JK_INLINE int32_t GroupOf(int32_t row) const { return Min<uint32_t>(ids[row], groups); }
};
void GroupRows(const Device& device, const GroupRowsArgs& args);

}  // namespace jk
