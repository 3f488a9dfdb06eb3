// A block of dense attention's rows, and which keys they see.
#pragma once

#include "attention/cpu_tiles.h"
#include "ops/attention/attention.h"

namespace jk::cpu {

// Positions of keys, or of queries.
struct Positions {
  int begin, end;

  int size() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

// No other keys are seen by these queries, and no other queries see these keys.
Positions KeysSeenBy(const DenseAttentionArgs& args, int batch, Positions queries);
Positions QueriesThatSee(const DenseAttentionArgs& args, int batch, Positions keys);

// The keys and values of one KV head of one sequence.
struct KeyHead {
  const DenseAttentionArgs& args;
  int batch, kv_head;

  int64_t Index(int key) const {
    return (int64_t{batch} * args.keys + key) * args.kv_heads + kv_head;
  }
  // Some keys' rows of an array like k or v, as to[key][d].
  void Read(const void* array, int dim, Positions keys, Matrix to) const;
};

// Up to kBlockRows of the rows that read one KV head, which are numbered
// query * group + (head within the group).
class DenseBlock {
 public:
  DenseBlock(const KeyHead& head, int first_row, int end_row);

  Positions Keys() const;

  // Moves to a tile of at most kBlockKeys keys, and gives it back without the keys at either end
  // that no row sees. The functions below are about that tile, and count keys from its start.
  Positions Select(Positions keys);

  bool HidesSome() const { return hides_some_; }

  // Whether the vector of rows from `row` sees `key`.
  JK_INLINE Ints Visible(int row, int key) const {
    return (detail::Read<Uints>(seen_[key / 32] + row) & 1u << key % 32) != 0;
  }

  // Turns the products scores[key][row] into scaled and capped scores, or -inf.
  void Adjust(int keys, Matrix scores) const;

  BlockRows rows;

 private:
  const DenseAttentionArgs& args_;
  const int batch_;
  int query_[kBlockRows];
  const uint8_t* mask_[kBlockRows];
  uint32_t seen_[kBlockKeys / 32][kBlockRows] = {};  // a bit for each key
  bool hides_some_ = false;
};

}  // namespace jk::cpu
