// Rows that belong to groups, such as experts. The rows stay where they are: a list of places names
// them group by group, and kernels gather and scatter as they read and write.
#pragma once

#include "common/divisor.h"

namespace jk {

struct RowOrder {
  const int32_t* rows = nullptr;  // The row at each place. Null is their own order.
  int32_t count = 0;              // of all the rows
  int32_t first = 0;              // the place at which this kernel starts
  Divisor copies;                 // So many rows in turn share one row of the input.

  JK_INLINE int64_t Row(int64_t place) const {
    return rows ? Min<uint32_t>(rows[first + place], count - 1) : first + place;
  }
  JK_INLINE int64_t Input(int64_t place) const {
    return copies.value == 1 ? Row(place) : copies.Quotient(Row(place));
  }
  JK_INLINE bool IsPlain() const { return !rows && copies.value == 1; }
};

struct Places {
  int32_t begin, end;
};

// With neither `starts` nor `ids`, there is one group, of all the rows.
struct Groups {
  int32_t count, rows;
  // Group g has the places from starts[g] up to starts[g + 1]. Those that follow belong to none,
  // and count as one more group.
  const int32_t* starts;
  // Each row's group, for rows too few to be worth sorting.
  const int32_t* ids;

  JK_INLINE Places Of(int group) const {
    const int32_t begin = Min<uint32_t>(starts[group], rows);
    return {begin, group == count ? rows : Max(begin, Min(starts[group + 1], rows))};
  }
};

}  // namespace jk
