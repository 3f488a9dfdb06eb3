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
  JK_DEVICE void Visit(int64_t row, uint32_t column, Visitor visit) const {
    const int64_t start = row * width + column;
    if (dtype == DType::kFloat32) return visit(static_cast<float*>(data) + start);
    if (dtype == DType::kBFloat16) return visit(static_cast<BFloat16*>(data) + start);
    return visit(static_cast<Float16*>(data) + start);
  }
};

// A thread has kRuns runs of adjacent columns. `begin` and `end` are columns below 2^31.
class Strip {
 public:
  static constexpr int kRun = 4, kRuns = 4, kSize = kRun * kRuns;

  // `threads` is blockDim.x; as a constant it saves address arithmetic.
  JK_DEVICE Strip(int begin, int threads) : begin_(begin), stride_(threads * kRun) {}

  JK_DEVICE float& operator[](int i) { return runs_[i / kRun][i % kRun]; }
  JK_DEVICE uint32_t Column(int i) const { return begin_ + threadIdx.x * kRun + Offset(i); }

  // What the columns from `end` on then hold is unspecified.
  JK_DEVICE void Load(const Rows& from, int64_t row, int end) {
    const int limit = Limit(end);
    from.Visit(row, Column(0), [&](auto* data) {
      if (from.aligned) {
        Packed<std::remove_pointer_t<decltype(data)>, kRun> packed[kRuns] = {};
#pragma unroll
        for (int r = 0; r < kRuns; ++r) {
          if (r * stride_ < limit) packed[r] = LoadPacked<kRun>(data + r * stride_);
        }
#pragma unroll
        for (int r = 0; r < kRuns; ++r) runs_[r] = Unpack(packed[r]);
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          Packed<std::remove_pointer_t<decltype(data)>, 1> packed = {};
          if (Has(i, limit)) packed = LoadPacked<1>(data + i / kRun * stride_ + i % kRun);
          (*this)[i] = Unpack(packed)[0];
        }
      }
    });
  }

  JK_DEVICE void FillFrom(int end, float filler) {
    const int limit = Limit(end);
    if (Has(kSize - 1, limit)) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) (*this)[i] = Has(i, limit) ? (*this)[i] : filler;
  }

  JK_DEVICE void Store(const Rows& to, int64_t row, int end) {
    const int limit = Limit(end);
    to.Visit(row, Column(0), [&](auto* data) {
      if (to.aligned) {
#pragma unroll
        for (int r = 0; r < kRuns; ++r) {
          if (r * stride_ < limit) gpu::Store(data + r * stride_, runs_[r]);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (Has(i, limit)) gpu::Store(data + i / kRun * stride_ + i % kRun, Splat<1>((*this)[i]));
        }
      }
    });
  }

 private:
  // These count from the thread's first column.
  JK_DEVICE int Offset(int i) const { return i / kRun * stride_ + i % kRun; }
  JK_DEVICE int Limit(int end) const { return Max(end - begin_, 0) - int(threadIdx.x) * kRun; }
  JK_DEVICE bool Has(int i, int limit) const { return i % kRun < limit - i / kRun * stride_; }

  int begin_, stride_;
  Floats<kRun> runs_[kRuns];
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
