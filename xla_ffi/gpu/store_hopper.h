// Stores a warp's sums as bfloat16 with few instructions, since Hopper's matrix units wait for it.
// Each pass goes through 2 KB of shared memory, and leaves it in whole lines.
#pragma once

#include "gpu/mma_hopper.h"

#if defined(JK_HOPPER_DEVICE)

namespace jk::gpu::hopper {

inline constexpr int kPassTiles = 4;

// Lane i names row i % 8 of the 8 × 8 matrix in pairs[i / 8], or of its transpose.
template <bool kTransposed>
JK_DEVICE void StoreMatrices(void* row, const Tile<BFloat16>& tile) {
#define JK_STORE(form)                                                                        \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form                                           \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(SharedAddress(row)),               \
               "r"(tile.pairs[0]), "r"(tile.pairs[1]), "r"(tile.pairs[2]), "r"(tile.pairs[3]) \
               : "memory")
  if constexpr (kTransposed) JK_STORE(".trans");
  if constexpr (!kTransposed) JK_STORE("");
#undef JK_STORE
}

// get(t) is tile t of a row of kTiles; start(r) is where row r goes, or null.
template <int kTiles, typename Get, typename Start>
JK_DEVICE void StoreRowOfTiles(void* room, int columns, Get get, Start start) {
  using Eight = Packed<BFloat16, 8>;
  const auto at = [&](int row, int chunk) {
    return static_cast<Eight*>(room) + 8 * row + (chunk ^ row % 8);
  };
  BFloat16* rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i] = start(4 * i + Lane() / 8);
#pragma unroll
  for (int first = 0; first < kTiles; first += kPassTiles) {
    SyncWarp();
#pragma unroll
    for (int t = 0; t < kPassTiles; ++t) {
      StoreMatrices<false>(at(Lane() % kTile, 2 * t + Lane() / kTile), get(first + t));
    }
    SyncWarp();
    const int column = first * kTile + Lane() % 8 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Eight values = *at(4 * i + Lane() / 8, Lane() % 8);
      if (rows[i] && column < columns) StorePacked(rows[i] + column, values);
    }
  }
}

// The same for the transpose, which has 16 columns and kTiles tiles of rows.
template <int kTiles, typename Get, typename Start>
JK_DEVICE void StoreTransposedTiles(void* room, int columns, Get get, Start start) {
  using Eight = Packed<BFloat16, 8>;
  const auto at = [&](int row, int chunk) {
    return static_cast<Eight*>(room) + 2 * row + (chunk ^ row / 4 % 2);
  };
#pragma unroll
  for (int first = 0; first < kTiles; first += kPassTiles) {
    BFloat16* rows[kPassTiles];
    SyncWarp();
#pragma unroll
    for (int t = 0; t < kPassTiles; ++t) {
      rows[t] = start((first + t) * kTile + Lane() / 2);
      StoreMatrices<true>(at(t * kTile + Lane() / kTile * 8 + Lane() % 8, Lane() / 8 % 2),
                          get(first + t));
    }
    SyncWarp();
#pragma unroll
    for (int t = 0; t < kPassTiles; ++t) {
      const Eight values = *at(t * kTile + Lane() / 2, Lane() % 2);
      if (rows[t] && Lane() % 2 * 8 < columns) StorePacked(rows[t] + Lane() % 2 * 8, values);
    }
  }
}

}  // namespace jk::gpu::hopper

#endif  // JK_HOPPER_DEVICE
