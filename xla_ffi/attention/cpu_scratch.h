// The sizes in the CPU attention kernels that Python needs, to give them their scratch.
#pragma once

namespace jk::cpu {

// A tile of scores is [key][row]. With rows in the lanes, the softmax needs no reductions.
inline constexpr int kBlockRows = 48, kBlockKeys = 64;

// A head in scratch is a multiple of this long: whole vectors on every instruction set.
inline constexpr int kDimStep = 16;

// A thread's arena is enough for any of the kernels: twelve tiles of heads, and four of scores.
inline constexpr int kArenaHeads = 12 * kBlockKeys, kArenaScores = 4 * kBlockKeys * kBlockRows;

// Decode splits a context into pieces of at least this many keys. A piece's partial result is a
// head of values, then its peak and its total.
inline constexpr int kMinPieceKeys = 128, kPieceStatistics = 2;

}  // namespace jk::cpu
