// Which thread copies which part of a SharedMatrix.
#pragma once

#include "gpu/async_copy.h"
#include "gpu/shared_matrix.h"

namespace jk::gpu {

// kThreads threads copy rows of 16-byte chunks, with up to eight neighbours on one row.
template <typename Matrix, int kThreads>
struct RowCopy {
  static constexpr int kLanesPerRow = Matrix::kPanelWidth / kChunkBytes;
  static constexpr int kPanels = Matrix::kRowBytes / Matrix::kPanelWidth;
  static constexpr int kRowsPerPass = kThreads / kLanesPerRow;
  static constexpr int kRows = Matrix::kBytes / Matrix::kRowBytes;
  static constexpr int kPasses = CeilDiv(kRows, kRowsPerPass);

  int first_row, byte;

  JK_DEVICE explicit RowCopy(unsigned thread)
      : first_row(thread / kLanesPerRow), byte(thread % kLanesPerRow * kChunkBytes) {}
  JK_DEVICE bool Active() const { return kRowsPerPass <= kRows || first_row < kRows; }
  JK_DEVICE int Row(int pass) const { return first_row + pass * kRowsPerPass; }
  JK_DEVICE int Byte(int panel) const { return byte + panel * Matrix::kPanelWidth; }
  JK_DEVICE char* Target(Matrix to, int pass, int panel) const {
    return to.Within(pass * kRowsPerPass, panel * Matrix::kPanelWidth, first_row, byte);
  }
};

}  // namespace jk::gpu
