// The CPU's tiles, for the calls that AttentionArgs describes: paged and sparse attention.
#pragma once

#include "attention/args.h"
#include "attention/cpu_tiles.h"

namespace jk::cpu {

inline Arenas ArenasOf(const AttentionArgs& args) {
  const int64_t bytes = args.scratch_rows * args.scratch_floats * sizeof(float);
  return {args.scratch, bytes, args.cache.head_dim};
}

inline Queries QueriesOf(const AttentionArgs& args) {
  const PagedCache& cache = args.cache;
  return {args.dtype, args.q,         args.out,        args.lse,
          args.heads, cache.head_dim, cache.value_dim, args.sinks};
}

// One row of a block: its place in q, out and lse, and in its sequence.
struct QueryRow {
  int token, head, position;
  int64_t index;

  QueryRow(const AttentionArgs& args, const QueryBlock& block, int row) {
    const int query = (block.first_row + row) / args.group;
    token = block.first_token + query, position = block.first_position + query;
    head = block.kv_head * args.group + (block.first_row + row) % args.group;
    index = int64_t{token} * args.heads + head;
  }
};

BlockRows RowsOf(const AttentionArgs& args, const QueryBlock& block);

// Stored keys or values as to[key][d], without their scales. A bad page gives `missing`.
void ReadKeys(const AttentionArgs& args, const PagedArray& array, const QueryBlock& block,
              int first_key, int keys, float missing, Matrix to);

// The values of a split cache as they lie, to[d][key], with zeros up to a whole vector of keys.
void ReadValueColumns(const AttentionArgs& args, const QueryBlock& block, int first_key, int keys,
                      Matrix to);

// What differs between the rows of a block, a row to a lane.
class RowTerms {
 public:
  RowTerms(const AttentionArgs& args, const QueryBlock& block);

  // Whether the vector of rows from `row` sees `key`.
  JK_INLINE Ints Visible(int row, int key) const {
    return (At(begin_, row) <= key) & (key < At(end_, row));
  }

  // Turns the products scores[key][row] into scaled, capped and biased scores, or -inf.
  void Adjust(int first_key, int keys, Matrix scores) const;

 private:
  using PerRow = int32_t[kBlockRows];
  JK_INLINE static Ints At(const PerRow& values, int row) {
    return detail::Read<Ints>(values + row);
  }

  const AttentionArgs& args_;
  const QueryBlock& block_;
  PerRow begin_, end_, position_;
  float slope_[kBlockRows];
};

}  // namespace jk::cpu
