// One warp's product of 32 quantised rows and a few tokens.
//
// A sum may take its terms in any order, so the four lanes that share a row of a tile each take a
// whole run: a step is four runs.
#pragma once

#include "gemm/output.h"

namespace jk::gpu::few_tokens {

inline constexpr int kRowTiles = 2, kWarpLines = kRowTiles * kTile,
                     kLaneLines = kRowTiles * kLaneRows;
inline constexpr int kStepRuns = 4, kRunChunks = kRun / kPiece,
                     kStepChunks = kStepRuns * kRunChunks;

using Values = Packed<BFloat16, kPiece>;

inline constexpr int kSetTokens = kTile / kLaneRows;  // A lane holds one token of each set.

template <typename F>
using DecoderOf = std::conditional_t<PairedCodes<F>::kExist, QuickDecoder<F>, GroupDecoder<F>>;

// A warp's sums for kSets sets of tokens.
template <typename F, int kSets>
struct Sums {
  static constexpr float kFactor = PairedCodes<F>::kExist ? QuickDecoder<F>::kFactor : 1;
  static constexpr int kTokenTiles = CeilDiv(kSets, kLaneRows);
  Accumulator tiles[kTokenTiles][kRowTiles] = {};
  // Another product adds up x under each scale, and leaves a lane the sums for its own run.
  Tile<BFloat16> selectors[F::kRunGroups];

  JK_DEVICE Sums() {
#pragma unroll
    for (int part = 0; part < F::kRunGroups; ++part) {
      const float one = TileRow(0) == TileColumn(part) ? 1 / kFactor : 0;
      const uint32_t pair = PackPair<BFloat16>(one, one);
      // The shuffle returns `pair` itself. It hides that two registers are equal, or the compiler
      // would keep one and copy it before each product.
      selectors[part] = {{pair}};
      selectors[part].pairs[kLanePairs / 2] = F::kHasMinimum ? Shuffle(pair, Lane()) : 0;
    }
  }

  JK_DEVICE void Add(int t, int r, const Tile<BFloat16>& weights, const Tile<BFloat16>& tokens) {
    if ((t + 1) * kLaneRows <= kSets) return Mma(tiles[t][r], weights, tokens);
    Mma<BFloat16, true>(tiles[t][r], weights, tokens);
  }

  // A lane's runs of one step, times its chunks of x, which start at x + offsets[set].
  JK_DEVICE void AddStep(const StoredRun<F> (&runs)[kLaneLines],
                         const DecoderOf<F> (&decoders)[kLaneLines][F::kRunGroups], const Values* x,
                         const int (&offsets)[kSets]) {
    constexpr bool kLacksMiddles = PairedCodes<F>::kExist && F::kHasMinimum;
    Accumulator totals[kSets] = {};
#pragma unroll
    for (int turn = 0; turn < kRunChunks; ++turn) {
      // Chunks 0 and 2 are the two halves of the same bytes.
      const int chunk = turn % 2 * 2 + turn / 2, part = chunk * kPiece / F::kGroup;
      Values weights[kLaneLines];
#pragma unroll
      for (int i = 0; i < kLaneLines; ++i)
        weights[i] = DecodeChunk(runs[i], chunk, decoders[i][part]);
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        Values tokens[kLaneRows];
#pragma unroll
        for (int slot = 0; slot < kLaneRows; ++slot) {
          const int set = t * kLaneRows + slot;
          tokens[slot] = set < kSets ? x[offsets[set] + chunk] : tokens[0];
          if constexpr (kLacksMiddles) {
            if (set < kSets) {
              Mma<BFloat16, true>(totals[set], BitCast<Tile<BFloat16>>(tokens[slot]),
                                  selectors[part]);
            }
          }
        }
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          const int half = i / kRowTiles, r = i % kRowTiles;
          Add(t, r, HalfOf(weights + r * kLaneRows, half), HalfOf(tokens, half));
        }
      }
    }
    if constexpr (kLacksMiddles) {  // Each scale's Middle(), times the sum of its x.
#pragma unroll
      for (int i = 0; i < kTokenTiles * kRowTiles; ++i) {
        const int t = i / kRowTiles, r = i % kRowTiles;
        Tile<BFloat16> middles = {}, tokens = {};
#pragma unroll
        for (int j = 0; j < F::kRunGroups * kLaneRows; ++j) {
          const int part = j / kLaneRows, slot = j % kLaneRows;
          const float* total = totals[Min(t * kLaneRows + slot, kSets - 1)].x + part;
          middles.pairs[j] = decoders[r * kLaneRows + slot][part].Middle();
          tokens.pairs[j] = PackPair<BFloat16>(total[0], total[2]);
        }
        Add(t, r, middles, tokens);
      }
    }
  }

  // As [tokens, pitch], still kFactor times too small.
  JK_DEVICE void Store(float* to, int pitch, int tokens) const {
#pragma unroll
    for (int i = 0; i < kTokenTiles * kRowTiles * kLaneElements; ++i) {
      const int e = i % kLaneElements, r = i / kLaneElements % kRowTiles,
                t = i / kLaneElements / kRowTiles;
      const int token = t * kTile + TileColumn(e);
      if (t * kLaneRows + e / 4 < kSets && token < tokens)
        to[token * pitch + r * kTile + TileRow(RowSlot(e))] = tiles[t][r].x[e];
    }
  }
};

}  // namespace jk::gpu::few_tokens
