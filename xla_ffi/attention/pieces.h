// Exact attention on a GPU cuts a sequence's keys into pieces, at places that depend on nothing but
// the position. A query's softmax starts afresh in each, and the pieces are then added in order. So
// decode may work on them all at once, and still give the bits of a kernel that walks along them.
#pragma once

#include "common/platform.h"

namespace jk {

// The first 2 kPiecesADoubling pieces have kFirstPieceKeys. Then they grow with the position.
inline constexpr int kFirstPieceKeys = 128, kPiecesADoubling = 16;
// The plan of a decode has this many bytes for each piece of each sequence, and once more.
inline constexpr int kPieceRecordBytes = 16;

struct KeyPiece {
  int number, begin, keys;

  JK_INLINE static KeyPiece Holding(int key) {
    int skipped = 0, keys = kFirstPieceKeys, own = unsigned(key) / kFirstPieceKeys;
    for (; own >= 2 * kPiecesADoubling; own /= 2) skipped += kPiecesADoubling, keys *= 2;
    return {skipped + own, own * keys, keys};
  }

  JK_INLINE static KeyPiece Numbered(int number) {
    const int doublings = Max(number / kPiecesADoubling - 1, 0);
    const int keys = kFirstPieceKeys << doublings;
    return {number, (number - doublings * kPiecesADoubling) * keys, keys};
  }

  JK_INLINE static bool StartsAt(int key) { return Holding(key).begin == key; }

  // Its end, or `limit` if that is sooner.
  JK_INLINE int End(int limit) const { return begin + Min(keys, limit - begin); }
};

}  // namespace jk
