// Prefill's work. A block of rows that sees far more than its share of all keys, as a few queries
// on a long context do, is cut along the keys into pieces, whose partial sums a later kernel
// merges.
#pragma once

#include "ops/paged_attention/gpu_partial.h"

namespace jk::gpu {

struct PrefillBlock : QueryBlock {
  int piece;  // or -1 for a whole block
};

// A block of rows is cut alike for each KV head, so pieces and cuts are counted for one.
struct Splits {
  static constexpr int kGrain = 128;  // of a piece's keys

  struct Totals {
    int pieces, cuts;
    float pieces_per_key;
  };
  struct Piece {
    int sequence, number, begin, end;
  };
  struct Cut {
    int first_piece, pieces;
  };

  int block_rows;
  unsigned whole_blocks;  // how many numbers there are, times the KV heads
  // The rest is null or 0 if the call is too small to cut anything.
  int most_pieces, piece_rows;
  Totals* totals;
  Piece* pieces;
  Cut* cuts;
  float* partials;  // [pieces, KV heads, piece_rows] of partial rows

  // For a kernel whose steps start at multiples of `grain`.
  JK_INLINE static int FirstKey(const QueryBlock& block, int grain = kTile) {
    return block.begin / grain * grain;
  }
  JK_INLINE static int Keys(const QueryBlock& block, int grain = kTile) {
    return Max(block.end - FirstKey(block, grain), 0);
  }

  // The most pieces to cut it into. Below 2, it stays whole.
  JK_DEVICE static int Share(const QueryBlock& block, float pieces_per_key) {
    return Min<int>(fmaf(Keys(block), pieces_per_key, 0.5f), Keys(block) / kShortestPiece);
  }

  unsigned MostBlocks(const AttentionArgs& args) const {
    return whole_blocks + most_pieces * args.cache.heads;
  }
  JK_DEVICE unsigned Blocks(const AttentionArgs& args) const {
    const int extra = totals ? totals->pieces : args.LiveSequences() - args.sequences;
    return whole_blocks + extra * args.cache.heads;
  }

  // Block `index` of `count`, which has no rows if there is nothing to do. The pieces come first,
  // and then later rows, which see more keys. The whole warp must call it.
  JK_DEVICE PrefillBlock Find(const TiledArgs& args, unsigned index, unsigned count) const {
    const unsigned kv_heads = args.cache.heads, reversed = count - 1 - index;
    if (reversed >= whole_blocks) {
      const Piece piece = pieces[index / kv_heads];
      QueryBlock block =
          args.NumberedBlock(piece.sequence, piece.number, index % kv_heads, block_rows);
      block.begin = Max(block.begin, piece.begin), block.end = piece.end;
      block.clear_end = Min(block.clear_end, piece.end);
      return {block, int(index / kv_heads)};
    }
    const int number = reversed / kv_heads;
    const int sequences = args.batches * args.LiveSequences();
    int begun = 0;
#pragma unroll 1
    for (int s = Lane(); s < sequences; s += kWarpSize) {
      begun += args.FirstBlockNumber(s, block_rows) <= number;
    }
    const int sequence = Max(WarpReduce(begun, Plus{}) - 1, 0);
    QueryBlock block = args.NumberedBlock(sequence, number, reversed % kv_heads, block_rows);
    if (count > whole_blocks && Share(block, totals->pieces_per_key) > 1) block.rows = 0;
    return {block, -1};
  }

  template <int kDim>
  JK_DEVICE float* PartialAt(const TiledArgs& args, int piece, int kv_head, int row) const {
    const int64_t rows = (piece * args.cache.heads + kv_head) * piece_rows + row;
    return partials + rows * kPartialFloats<kDim>;
  }

  // Stores a warp's 16 rows from `first_row`: as results, or as a piece's partial sums.
  template <typename F>
  JK_DEVICE void Store(const TiledArgs& args, const PrefillBlock& block, int first_row,
                       TileSoftmax softmax, Accumulator (&out)[F::kDim / kTile],
                       OutputStage stage) const {
    if (block.piece < 0) return StoreRows<F>(args, block, first_row, softmax, out, stage);
    MarkSpoiltRows(softmax, out);
    StorePartialRows<F>(PartialAt<F::kDim>(args, block.piece, block.kv_head, first_row),
                        block.rows - first_row, softmax, out);
  }
};

// Call these before and after a prefill kernel whose blocks have `block_rows` rows.
Splits PlanSplits(const Device& device, const TiledArgs& args, int block_rows);
void MergeSplits(const Device& device, const TiledArgs& args, const Splits& splits);

}  // namespace jk::gpu
