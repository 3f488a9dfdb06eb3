// The part of a row that blockDim.x threads hold in registers at once, as floats. The row's type
// and alignment are run-time values, so kernels built on this need no templates for them.
#pragma once

#include "gpu/index.h"
#include "gpu/vector.h"

namespace jk::gpu {

// Rows in memory. `aligned` says that each starts at a multiple of four elements.
struct Rows {
  void* data;
  DType dtype;
  bool aligned;
  int64_t width;

  Rows(const void* data, DType dtype, int64_t width)
      : data(const_cast<void*>(data)),
        dtype(dtype),
        aligned(width % 4 == 0 && Aligned(data)),
        width(width) {}

  template <typename Visitor>
  JK_DEVICE void Visit(int64_t row, Visitor visit) const {
    if (dtype == DType::kFloat32) return visit(static_cast<float*>(data) + row * width);
    if (dtype == DType::kBFloat16) return visit(static_cast<BFloat16*>(data) + row * width);
    return visit(static_cast<Float16*>(data) + row * width);
  }
};

// Columns are unsigned, so that those just past a row of 2^31 - 1 do not overflow.
struct Strip {
  static constexpr int kRun = 4, kRuns = 4, kSize = kRun * kRuns;  // a thread's share

  uint32_t begin;
  Floats<kRun> runs[kRuns];

  JK_DEVICE float& operator[](int i) { return runs[i / kRun][i % kRun]; }
  JK_DEVICE uint32_t Column(int i) const {
    return begin + (i / kRun * blockDim.x + threadIdx.x) * kRun + i % kRun;
  }

  // Columns from `end` on hold `filler`.
  JK_DEVICE Strip(const Rows& from, int64_t row, uint32_t begin, uint32_t end, float filler)
      : begin(begin) {
    from.Visit(row, [&](auto* data) {
      if (from.aligned) {
        Packed<std::remove_pointer_t<decltype(data)>, kRun> packed[kRuns] = {};
#pragma unroll
        for (int r = 0; r < kRuns; ++r) {
          if (Column(r * kRun) < end) packed[r] = LoadPacked<kRun>(data + Column(r * kRun));
        }
#pragma unroll
        for (int r = 0; r < kRuns; ++r) runs[r] = Unpack(packed[r]);
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          (*this)[i] = Column(i) < end ? Load<1>(data + Column(i))[0] : 0;
        }
      }
    });
    Fill(end, filler);
  }

  JK_DEVICE void Fill(uint32_t end, float filler) {
    if (Column(kSize - 1) < end) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) (*this)[i] = Column(i) < end ? (*this)[i] : filler;
  }

  JK_DEVICE void StoreTo(const Rows& to, int64_t row, uint32_t end) {
    to.Visit(row, [&](auto* data) {
      if (to.aligned) {
#pragma unroll
        for (int r = 0; r < kRuns; ++r) {
          if (Column(r * kRun) < end) Store(data + Column(r * kRun), runs[r]);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (Column(i) < end) Store(data + Column(i), Splat<1>((*this)[i]));
        }
      }
    });
  }
};

// A block whose rows of threads each hold `width` columns, if `most` threads are enough.
inline dim3 StripBlock(int64_t width, int most) {
  const int wanted = Min<int64_t>(CeilDiv(width, Strip::kSize), most);
  const int threads =
      wanted <= kWarpSize ? NextPowerOfTwo(wanted) : CeilDiv(wanted, kWarpSize) * kWarpSize;
  return dim3(threads, Max(256 / threads, 1));
}

// Cuts rows into pieces, so that a few wide ones fill the GPU.
struct Pieces {
  uint32_t count, span, width;

  Pieces(int64_t rows, int64_t width, int64_t most, int64_t blocks) : width(width) {
    const int64_t wanted = Max<int64_t>(Min(most, blocks / Max<int64_t>(rows, 1)), 1);
    span = CeilDiv(CeilDiv(width, wanted), 128) * 128;
    count = CeilDiv(width, span);
  }
  JK_DEVICE uint32_t Begin(uint32_t piece) const { return piece * span; }
  JK_DEVICE uint32_t End(uint32_t piece) const { return Min(Begin(piece) + span, width); }
};

}  // namespace jk::gpu
