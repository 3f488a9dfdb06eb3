// A matrix in shared memory, arranged so that tile loads and chunk copies have no bank conflicts.
#pragma once

#include "gpu/mma.h"

namespace jk::gpu {

// The dynamic shared memory that every supported GPU of this warp size gives a block.
inline constexpr int kPortableSharedBytes = kWarpSize == 32 ? 99 * 1024 : 64 * 1024;

// The columns are cut into panels of 128 bytes, stored one after another, and within each 1,024
// bytes the 16-byte chunks of line i are permuted by XOR with i. Hopper's wgmma reads the same
// arrangement as its "128-byte swizzle".
template <typename T, int kRows, int kColumns>
struct SharedMatrix {
  static constexpr int kRowBytes = kColumns * sizeof(T);
  static constexpr int kPanelWidth = kRowBytes < 128 ? kRowBytes : 128;
  static constexpr int kPanelBytes = kRows * kPanelWidth;
  static constexpr int kBytes = kRows * kRowBytes;

  char* data;

  JK_DEVICE static constexpr unsigned Offset(unsigned row, unsigned byte) {
    const unsigned plain =
        byte / kPanelWidth * kPanelBytes + row * kPanelWidth + byte % kPanelWidth;
    return plain ^ (plain >> 3 & 0x70);
  }

  JK_DEVICE T* At(int row, int column) const {
    return reinterpret_cast<T*>(data + Offset(row, column * sizeof(T)));
  }

  // The address of (row + inner_row, byte + inner_byte), where no two terms share a bit. Offset is
  // linear over XOR, so for a constant corner this costs a lane one of a few values and a constant.
  JK_DEVICE char* Within(int row, int byte, int inner_row, int inner_byte) const {
    const unsigned corner = Offset(row, byte);
    return data + (Offset(inner_row, inner_byte) ^ (corner & 0x70)) + (corner & ~0x70u);
  }

  // The 16 rows of 32 bytes whose corner is at (row, column), as a tile of 16-bit elements.
  template <typename Element, Side kSide>
  JK_DEVICE Tile<Element> LoadBits(int row, int column) const {
    return LoadTile<Element, kSide>(
        [&](int r, int c) { return Within(row, column * sizeof(T), r, 2 * c); });
  }

  // The tile whose corner is at (row, column). `widen` turns an element into a float32.
  template <Side kSide, typename Widen>
  JK_DEVICE Tile<float> LoadWidened(int row, int column, Widen widen) const {
    Accumulator values;
#pragma unroll
    for (int e = 0; e < kLaneElements; ++e) {
      const int r = TileRow(RowSlot(e)), c = TileColumn(e);
      constexpr bool kSwap = kSide == Side::kRightTransposed;
      values.x[e] = widen(*reinterpret_cast<const T*>(
          Within(row, column * sizeof(T), kSwap ? c : r, (kSwap ? r : c) * sizeof(T))));
    }
    return ToTile<float>(values);
  }

  template <Side kSide>
  JK_DEVICE Tile<T> Load(int row, int column) const {
    if constexpr (std::is_same_v<T, float>) {
      return LoadWidened<kSide>(row, column, [](float x) { return x; });
    } else {
      return LoadBits<T, kSide>(row, column);
    }
  }
};

}  // namespace jk::gpu
