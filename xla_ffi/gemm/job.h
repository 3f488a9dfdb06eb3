// One matrix product for every GPU kernel that needs one. A main loop (portable.h or hopper.h) runs
// a job, which supplies the rest:
//
//   Factor down, across      the factors that give the result its rows and its columns
//   SetTile(rows, columns)   on the host; returns the most tiles that there can be
//   Find(index, cursor, tile)
//                            the schedule: false past the last tile. A whole warp calls it.
//   Down(tile), Across(tile) what the tile takes of each factor
//   Finish<kSwapped>(tile, sums, row, column, staging)
//                            the epilogue, for one warp's sums
//   ReadsEarly()             whether Find and `across` need not wait for the kernel before
//
// In those two loops one accumulator walks each sum in order, so a result does not depend on the
// tile that it is in. The other kernels split sums, but only if the product need not be exact.
#pragma once

#include "common/groups.h"
#include "gemm/decode.h"
#include "gpu/index.h"

namespace jk::gpu {

// Part of a result. It has no work if it has no rows.
struct ResultTile {
  int group, first_row, rows, first_column, columns;
  int first_term, terms;
  int first_hidden;  // With an activation, the columns are gates, and this is where they lead.
};

// Some lines of a matrix, from a column on. A tile of a factor has a line for each of its results,
// or if the factor is transposed, for each term of the sum.
struct Window {
  int first_line, lines, first_column;
};

inline constexpr int32_t kNoLine = -1;

struct Factor {
  AnyFloats dense;  // The matrix is this, or if this is null, `quantized`.
  QuantizedMatrix quantized;
  int32_t lines, width;
  bool aligned;  // whether each line starts at a multiple of eight elements
  RowOrder order;
  // If not 0, eight lines alternate with their partners, which lie this many lines further on.
  int32_t half;

  static Factor Dense(AnyFloats values, int32_t lines, int32_t width, RowOrder order = {}) {
    return {values, {}, lines, width, width % 8 == 0 && Aligned(values.data), order};
  }

  // Line i of a tile, or past the window's end, kNoLine.
  JK_DEVICE int32_t Line(Window window, int i) const {
    return Own(i) < window.lines ? NearestLine(window, i) : kNoLine;
  }
  // The same, but past the end it repeats the last.
  JK_DEVICE int32_t NearestLine(Window window, int i) const {
    return order.Input(window.first_line + NearestOffset(window, i));
  }
  // Its distance from the window's first line, for a factor with no order.
  JK_DEVICE int32_t NearestOffset(Window window, int i) const {
    return Min(Own(i), window.lines - 1) + (i & 8 ? half : 0);
  }

 private:
  JK_DEVICE int Own(int i) const { return half ? i / 16 * 8 + i % 8 : i; }
};

// Where a schedule has got to. A block's tiles come in rising order.
struct Cursor {
  int group = 0, earlier_tiles = 0;
};

// Numbers the tiles of a result in bands of a few tiles' height, down each column of a band. Blocks
// that run together then share both factors in the cache.
struct Bands {
  uint32_t down, across;
  Divisor height, last_height, tiles;

  Bands() = default;
  Bands(uint32_t down, uint32_t across, uint32_t most)
      : down(down), across(across), height(CeilDiv(down, CeilDiv(down, most))) {
    last_height = Divisor((down - 1) % height.value + 1), tiles = Divisor(height.value * across);
  }

  JK_DEVICE bool Find(uint32_t index, int& row, int& column) const {
    const uint32_t band = tiles.Quotient(index), within = index - band * tiles.value;
    const bool is_last = (band + 1) * height.value >= down;
    column = is_last ? last_height.Quotient(within) : height.Quotient(within);
    row = band * height.value + within - column * (is_last ? last_height.value : height.value);
    return index < down * across;
  }
};

// The height of a band whose rows take about this much of the cache.
inline uint32_t BandTiles(int tile_rows, int terms) {
  constexpr int64_t kBandValues = 8 << 20;
  return Max<int64_t>(kBandValues / tile_rows / terms, 4);
}

// N values, of which those from `count` on are 0. If `aligned`, there are N or none. The other
// loop stays rolled, since it is rare and has many copies.
template <int N>
JK_DEVICE Floats<N> ReadSome(AnyFloats from, int64_t at, int count, bool aligned) {
  if (aligned && count > 0) return Load<N>(from, at);
  Floats<N> values = Splat<N>(0);
#pragma unroll 1
  for (int i = Min(count, N) - 1; i >= 0; --i) {
#pragma unroll
    for (int j = N - 1; j > 0; --j) values[j] = values[j - 1];
    values[0] = from[at + i];
  }
  return values;
}

template <typename T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>      ? DType::kFloat32
                                  : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                                                : DType::kFloat16;

}  // namespace jk::gpu
