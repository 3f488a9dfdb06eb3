// A task is one block of one group's result. It widens a few of the group's rows at a time, and
// adds their outer products in registers.
#include "cpu/math.h"
#include "cpu/threads.h"
#include "ops/grouped/grouped.h"

namespace jk {
namespace {

using namespace cpu;

// A tile's sums take three quarters of the vector registers.
constexpr int kTileRows = kLanes == 16 ? 12 : 6, kTileVectors = 2;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kRows = 96, kColumns = 192, kDepth = 64;
static_assert(kRows % kTileRows == 0 && kRows % kLanes == 0 && kColumns % kTileColumns == 0);

// Columns from `first` on, of `count` rows from `place` on. Zeros follow the last column.
template <int kWidth>
void Widen(const OuterFactor& factor, int place, int count, int first, float (*to)[kWidth]) {
  const int columns = Min(kWidth, factor.width - first);
  VisitFloat(factor.values.dtype, [&](auto type) {
    using T = decltype(type);
    const auto row = [&](int i) JK_LAMBDA {
      return static_cast<const T*>(factor.values.data) +
             factor.order.Input(place + i) * factor.width + first;
    };
    for (int i = 0; i < count; ++i) {
      const T *from = row(i), *ahead = row(Min(i + 8, count - 1));
      if (columns < kWidth) std::memset(to[i], 0, sizeof(to[i]));
      ForVectors(columns, [&](int64_t j, auto lanes) JK_LAMBDA {
        __builtin_prefetch(ahead + j);
        Store(to[i] + j, Load(from + j, lanes));
      });
    }
  });
}

JK_INLINE void AddTile(const float* a, const float* b, int count, float* totals) {
  Floats sums[kTileRows][kTileVectors] = {};
#pragma GCC unroll 2
  for (int i = 0; i < count; ++i, a += kRows, b += kColumns) {
#pragma GCC unroll 12
    for (int r = 0; r < kTileRows; ++r) {
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] += Load(b + v * kLanes) * a[r];
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < kTileRows; ++r) {
    for (int v = 0; v < kTileVectors; ++v) {
      float* total = totals + r * kColumns + v * kLanes;
      Store(total, Load(total) + sums[r][v]);
    }
  }
}

void Block(const OuterProductArgs& args, int64_t group, int row, int column) {
  alignas(64) float a[kDepth][kRows], b[kDepth][kColumns], totals[kRows][kColumns] = {};
  const int rows = Min(kRows, args.a.width - row), columns = Min(kColumns, args.b.width - column);
  const Places places = args.groups.Of(group);
  for (int place = places.begin; place < places.end; place += kDepth) {
    const int count = Min(kDepth, places.end - place);
    Widen(args.a, place, count, row, a), Widen(args.b, place, count, column, b);
    for (int c = 0; c < columns; c += kTileColumns) {
      for (int r = 0; r < rows; r += kTileRows) AddTile(a[0] + r, b[0] + c, count, totals[r] + c);
    }
  }
  VisitFloat(args.dtype, [&](auto type) {
    for (int r = 0; r < rows; ++r) {
      auto* y =
          static_cast<decltype(type)*>(args.y) + (group * args.a.width + row + r) * args.b.width;
      ForVectors(columns, [&](int64_t i, auto lanes)
                              JK_LAMBDA { Store(y + column + i, Load(totals[r] + i), lanes); });
    }
  });
}

}  // namespace

void OuterProduct(const Device& device, const OuterProductArgs& args) {
  const int64_t across = CeilDiv(args.b.width, kColumns),
                blocks = across * CeilDiv(args.a.width, kRows);
  const int64_t cost = kRows * kColumns * CeilDiv(args.groups.rows, 8 * int64_t{args.groups.count});
  ParallelFor(device, args.groups.count * blocks, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      Block(args, task / blocks, task % blocks / across * kRows, task % across * kColumns);
    }
  });
}

}  // namespace jk
