// What the GPU kernels of `linear` share.
#pragma once

#include "gpu/activation.h"
#include "gpu/async_copy.h"
#include "gpu/blocks.h"
#include "gpu/index.h"
#include "gpu/reduce.h"
#include "gpu/vector.h"
#include "ops/linear/linear.h"

namespace jk::gpu {

inline constexpr int kChunk = kGpuMatvecColumns;  // values of x that a lane reads together

void DenseMatvec(const Device& device, const LinearArgs& args);
void QuantizedMatvec(const Device& device, const LinearArgs& args);
void DenseMatmul(const Device& device, const LinearArgs& args);

JK_DEVICE float WithBias(const LinearArgs& args, int64_t row, float sum) {
  return args.bias ? sum + args.bias[row] * args.bias_share : sum;
}

// Every block soon needs the norm's weight, so the first ones send for it.
JK_DEVICE void PrefetchNorm(const LinearArgs& args) {
  const uint32_t i = (blockIdx.x * blockDim.x + threadIdx.x) * 16;
  if (!args.norm || blockIdx.x >= 8 || i >= args.width) return;
  Prefetch(static_cast<const char*>(args.norm.data) +
           (args.norm.dtype == DType::kFloat32 ? 4 : 2) * i);
}

// A chunk of one token and of the norm's weight, unconverted so that more loads can start.
template <typename T>
class InputChunk {
  Packed<T, kChunk> x_;
  Fetched<kChunk> gain_;

 public:
  JK_DEVICE void Read(const LinearArgs& args, uint32_t chunk) {
    x_ = LoadPacked<kChunk>(static_cast<const T*>(args.x.data) + chunk * kChunk);
    if (args.norm) gain_.Read(args.norm, chunk * kChunk);
  }

  JK_DEVICE Floats<kChunk> Weighted(const LinearArgs& args, float& squares) const {
    const Floats<kChunk> x = Unpack(x_);
    if (!args.norm) return x;
    squares += Dot(x, x);
    return x * (gain_.Convert(args.norm.dtype) + Splat<kChunk>(args.norm_offset));
  }
};

// Sums each of kCount values over the warp, and gives lane l sum l / (kWarpSize / kCount). Each
// round halves the values that a lane holds, so this takes few more shuffles than one sum would.
template <int kCount>
JK_DEVICE float ScatterSums(float (&values)[kCount]) {
  int bit = kWarpSize / 2;
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2, bit /= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float first = values[i], second = values[i + half];
      values[i] = (upper ? second : first) + ShuffleXor(upper ? first : second, bit);
    }
  }
  return WarpReduce(values[0], Plus{}, kWarpSize / kCount);
}

// The sums behind N results. A norm's weight is in the products already, and its divisor is not.
template <int N>
struct Totals {
  Floats<N> products, partners;
  float squares;
};

// Up to N adjacent results of one token. Make it early: it sends for their residual, and leaves
// that unconverted so that nothing waits for it until the end.
template <int N>
class Results {
  uint32_t output_, count_, residual_[N] = {};
  uint64_t index_;

 public:
  JK_DEVICE Results(const LinearArgs& args, uint32_t token, uint32_t output, bool wanted)
      : output_(output) {
    const uint32_t outputs = args.Outputs();
    count_ = wanted && output < outputs ? outputs - output : 0;
    index_ = uint64_t{token} * outputs + output;
    if (!args.residual) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i >= count_) continue;
      residual_[i] = args.y_dtype == DType::kFloat32
                         ? static_cast<const uint32_t*>(args.residual)[index_ + i]
                         : static_cast<const uint16_t*>(args.residual)[index_ + i];
    }
  }

  JK_DEVICE explicit operator bool() const { return count_ > 0; }

  JK_DEVICE void Finish(const LinearArgs& args, const Totals<N>& totals) const {
    const uint32_t width = args.width;
    const float r = args.norm ? rsqrtf(FastDivide(totals.squares, width) + args.eps) : 1.0f;
    Floats<N> y = totals.products * r, up = totals.partners * r;
#pragma unroll
    for (int i = 0; args.bias && i < N; ++i) {
      const uint32_t output = output_ + Min<uint32_t>(i, count_ - 1);
      y[i] = WithBias(args, output, y[i]);
      if (args.activation) up[i] = WithBias(args, output + args.Outputs(), up[i]);
    }
    if (args.activation.kind == Activation::Kind::kGeneral) y = ActivateAny(args, y, up);
    if (args.y_dtype == DType::kBFloat16) return Write<BFloat16>(args, y, up);
    args.y_dtype == DType::kFloat32 ? Write<float>(args, y, up) : Write<Float16>(args, y, up);
  }

 private:
  // The halves are rounded as if they had been stored.
  template <typename T>
  JK_DEVICE static Floats<N> Rounded(const Floats<N>& x) {
    return Unpack(Pack<T>(x));
  }

  // One copy for all types: three would crowd the registers of the loops that this ends.
  JK_DEVICE static Floats<N> ActivateAny(const LinearArgs& args, Floats<N> y, Floats<N> up) {
    if (args.y_dtype == DType::kBFloat16) y = Rounded<BFloat16>(y), up = Rounded<BFloat16>(up);
    if (args.y_dtype == DType::kFloat16) y = Rounded<Float16>(y), up = Rounded<Float16>(up);
    return Activate(args.activation, y, up);
  }

  template <typename T>
  JK_DEVICE void Write(const LinearArgs& args, Floats<N> y, Floats<N> up) const {
    if (args.activation.kind == Activation::Kind::kPlainSwiglu) {
      y = Activate(PlainSwiglu{}, Rounded<T>(y), Rounded<T>(up));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Packed<T, 1> residual = {{static_cast<typename Packed<T, 1>::Word>(residual_[i])}};
      const Floats<1> sum = {{y[i] + Unpack(residual)[0]}};
      if (i < count_) Store(static_cast<T*>(args.y) + index_ + i, sum);
    }
  }
};

}  // namespace jk::gpu
