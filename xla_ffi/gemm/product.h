// The jobs of gemm/args.h. Their schedules read the groups' sizes on the device.
#pragma once

#include "gemm/args.h"
#include "gemm/output.h"

namespace jk::gpu {

struct ProductJob {
  Factor down, across;
  Output output;
  Groups groups;
  int32_t inputs, outputs;
  bool transposed, exact;
  int32_t tile_rows, tile_columns;
  Divisor row_divisor, packing_tiles, column_tiles;
  Bands bands;

  explicit ProductJob(const ProductArgs& args)
      : groups(args.groups),
        inputs(args.inputs),
        outputs(args.outputs),
        transposed(args.transposed),
        exact(args.exact) {
    down = Factor::Dense(args.x, groups.rows / args.order.copies.value, inputs, args.order);
    across = Factor::Dense(args.dense, groups.count * (transposed ? inputs : outputs),
                           transposed ? outputs : inputs);
    across.quantized = args.quantized, across.half = args.half;
    output = {args.dtype,      outputs,   args.y,       args.hidden,   args.order,      args.bias,
              args.bias_share, args.fill, groups.count, args.residual, args.activation, args.half};
    output.rounds_first = exact;
    output.Plan();
  }

  // The rows that a group has, if they are spread evenly.
  int32_t UsualRows() const { return groups.ids ? 1 : CeilDiv(groups.rows, groups.count); }
  int64_t UsualRowTiles(int rows) const {
    return groups.ids ? groups.rows
                      : Min(groups.rows, groups.count) * int64_t{CeilDiv(UsualRows(), rows)};
  }

  unsigned SetTile(int rows, int columns) {
    const int32_t packed = output.activation ? output.half : outputs;
    tile_rows = rows, tile_columns = columns >> bool(output.activation);
    row_divisor = Divisor(rows), packing_tiles = Divisor(CeilDiv(packed, tile_columns));
    column_tiles = Divisor((outputs >> bool(output.activation)) / packed * packing_tiles.value);
    const int64_t whole = CeilDiv(groups.rows, rows);
    bands = Bands(whole, column_tiles.value, BandTiles(rows, inputs));
    const int64_t row_tiles = groups.ids      ? groups.rows
                              : groups.starts ? Min<int64_t>(groups.rows, whole + groups.count)
                                              : whole;
    return Blocks(row_tiles * column_tiles.value, 1);
  }

  JK_INLINE bool ReadsEarly() const { return !groups.starts && !groups.ids; }

  JK_DEVICE bool Find(uint32_t index, Cursor& cursor, ResultTile& tile) const {
    int row = column_tiles.Quotient(index), column = index - row * column_tiles.value;
    if (groups.starts) {
      if (!FindRows(row, cursor, tile)) return false;
    } else if (groups.ids) {
      if (row >= groups.rows) return false;
      tile.group = groups.ids[row], tile.first_row = row,
      tile.rows = InRange(tile.group, groups.count);
    } else {
      if (!bands.Find(index, row, column)) return false;
      tile.group = 0, tile.first_row = row * tile_rows;
      tile.rows = Min(tile_rows, groups.rows - tile.first_row);
    }
    const int packing = packing_tiles.Quotient(column);
    const int first = (column - packing * packing_tiles.value) * tile_columns;
    tile.first_hidden = packing * output.half + first;
    tile.first_column = packing * output.half + tile.first_hidden;
    tile.columns = Min(tile_columns, (output.activation ? output.half : outputs) - first);
    tile.terms = InRange(tile.group, groups.count) ? inputs : 0;
    if (tile.rows == 0) tile.group = 0;
    return true;
  }

  JK_DEVICE Window Down(const ResultTile& tile) const { return {tile.first_row, tile.rows, 0}; }
  JK_DEVICE Window Across(const ResultTile& tile) const {
    if (transposed) return {tile.group * inputs, inputs, tile.first_column};
    return {tile.group * outputs + tile.first_column, tile.columns, 0};
  }

  template <bool kSwapped, typename Sums>
  JK_DEVICE void Finish(const ResultTile& tile, Sums& sums, int row, int column,
                        Staging& staging) const {
    output.Finish<kSwapped>(tile, sums, row, column, staging);
  }

 private:
  // Counts through the groups' tiles of rows, with a lane for each group.
  JK_DEVICE bool FindRows(int index, Cursor& cursor, ResultTile& tile) const {
    for (const int count = groups.count + bool(output.fill); cursor.group < count;
         cursor.group += kWarpSize) {
      const int group = cursor.group + Lane();
      const Places own = group < count ? groups.Of(group) : Places{0, 0};
      const int tiles = row_divisor.Quotient(own.end - own.begin + tile_rows - 1);
      int through = tiles;  // those of this lane's group and the ones before it
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int before = Shuffle(through, Max(Lane() - distance, 0));
        if (Lane() >= distance) through += before;
      }
      through += cursor.earlier_tiles;
      if (const int lane = __popcll(Ballot(through <= index)); lane < kWarpSize) {
        tile.group = cursor.group + lane;
        tile.first_row = Shuffle(own.begin + (index - (through - tiles)) * tile_rows, lane);
        tile.rows = Min(tile_rows, Shuffle(own.end, lane) - tile.first_row);
        return true;
      }
      cursor.earlier_tiles = Shuffle(through, kWarpSize - 1);
    }
    return false;
  }
};

// Both factors are transposed. A tile walks all of its group's rows.
struct OuterJob {
  Factor down, across;
  Output output;
  Groups groups;
  int32_t tile_rows, tile_columns;
  Divisor group_tiles, column_tiles;

  explicit OuterJob(const OuterProductArgs& args) : output{}, groups(args.groups) {
    const auto factor = [&](const OuterFactor& f) {
      return Factor::Dense(f.values, groups.rows / f.order.copies.value, f.width, f.order);
    };
    down = factor(args.a), across = factor(args.b);
    output.dtype = args.dtype, output.width = args.b.width, output.y = args.y;
    output.Plan();
  }

  unsigned SetTile(int rows, int columns) {
    tile_rows = rows, tile_columns = columns,
    column_tiles = Divisor(CeilDiv(across.width, columns));
    group_tiles = Divisor(Blocks(int64_t{column_tiles.value} * CeilDiv(down.width, rows), 1));
    return Blocks(int64_t{group_tiles.value} * groups.count, 1);
  }

  JK_INLINE bool ReadsEarly() const { return false; }

  JK_DEVICE bool Find(uint32_t index, Cursor&, ResultTile& tile) const {
    tile.group = group_tiles.Quotient(index);
    if (tile.group >= groups.count) return false;
    index -= tile.group * group_tiles.value;
    const int row = column_tiles.Quotient(index), first = row * tile_rows;
    tile.first_row = tile.group * down.width + first,
    tile.rows = Min(tile_rows, down.width - first);
    tile.first_column = (index - row * column_tiles.value) * tile_columns;
    tile.columns = Min(tile_columns, across.width - tile.first_column);
    const Places places = groups.Of(tile.group);
    tile.first_term = places.begin, tile.terms = places.end - places.begin;
    return true;
  }

  JK_DEVICE Window Down(const ResultTile& tile) const {
    return {tile.first_term, tile.terms, tile.first_row - tile.group * down.width};
  }
  JK_DEVICE Window Across(const ResultTile& tile) const {
    return {tile.first_term, tile.terms, tile.first_column};
  }

  template <bool kSwapped, typename Sums>
  JK_DEVICE void Finish(const ResultTile& tile, Sums& sums, int row, int column,
                        Staging& staging) const {
    output.Finish<kSwapped>(tile, sums, row, column, staging);
  }
};

void FewTokensProduct(const Device& device, ProductJob job, const InputNorm& norm);

// These return false, and do nothing, unless the GPU is a Hopper and the factors suit its kernels.
bool DenseOnHopper(const Device& device, const ProductJob& job);
bool QuantizedOnHopper(const Device& device, const ProductJob& job);
bool TransposedQuantizedOnHopper(const Device& device, const ProductJob& job);
bool OuterOnHopper(const Device& device, const OuterJob& job);

}  // namespace jk::gpu
