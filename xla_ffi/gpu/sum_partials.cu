#include "common/sum_partials.h"
#include "gpu/index.h"

namespace jk {
namespace {

// A block takes one 32-byte sector of every row, so that narrow weights still make many blocks.
constexpr int kColumns = 8, kRows = 64;

__global__ void __launch_bounds__(kColumns* kRows)
    SumPartialsKernel(const float* partials, int64_t rows, int64_t stride, int64_t width,
                      float* total) {
  __shared__ float sums[kRows][kColumns];
  const int64_t column = int64_t{blockIdx.x} * kColumns + threadIdx.x;
  float sum = 0;
  if (column < width) {
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < rows; row += kRows)
      sum += partials[row * stride + column];
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y == 0 && column < width) {
    for (int row = 1; row < kRows; ++row) sum += sums[row][threadIdx.x];
    total[column] = sum;
  }
}

}  // namespace

void SumPartials(const Device& device, const float* partials, int64_t rows, int64_t stride,
                 int64_t width, float* total) {
  gpu::Launch(SumPartialsKernel, {gpu::Blocks(width, kColumns), dim3(kColumns, kRows)}, device,
              partials, rows, stride, width, total);
}

}  // namespace jk
