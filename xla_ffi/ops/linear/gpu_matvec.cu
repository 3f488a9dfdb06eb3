// One token. A thread keeps a piece of x in registers and meets it with that piece of several rows,
// all of which it asks for at once: a block makes one trip to memory, in whole cache lines.
#include "gpu/reduce.h"
#include "ops/linear/gpu.h"

namespace jk::gpu {
namespace {

constexpr int kThreads = 128;

// A Piece is the kValues weights that a thread takes from each of kRows rows.
template <typename W>
struct DensePiece {
  static constexpr int kValues = 8, kRows = 4, kResidentBlocks = 4;
  using Input = Floats<kValues>;
  Packed<W, kValues> weights;

  static JK_DEVICE Input Prepare(const Floats<kValues>& values) { return values; }

  JK_DEVICE void Read(const LinearArgs& args, uint32_t row, uint32_t piece) {
    const uint64_t offset =
        uint64_t{row * (static_cast<uint32_t>(args.width) / kValues) + piece} * kValues;
    weights = LoadStreaming<kValues>(static_cast<const W*>(args.dense.data) + offset);
  }

  JK_DEVICE float AddDot(const Input& x, float sum) const {
    const Floats<kValues> w = Unpack(weights);
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum += w[i] * x[i];
    return sum;
  }
};

// A piece is a run, so each thread rounds its own x to int8, with no kernel before this one.
template <typename F>
struct QuantizedPiece {
  static constexpr int kValues = kRun, kRows = 8, kGroupWords = F::kGroup / 4;
  // Narrow codes need fewer registers, and more blocks to keep as many bytes in flight.
  static constexpr int kResidentBlocks = F::kLowBits + F::kHighBits <= 4 ? 5 : 4;
  struct Input {
    uint32_t codes[kRun / 4];
    int sums[F::kRunGroups];
    float scale;  // not finite if any x is not
  };
  StoredRun<F> weights;

  static JK_DEVICE Input Prepare(const Floats<kRun>& values) {
    float largest = 1e-35f, poison = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      largest = fmaxf(largest, fabsf(values[i])), poison += values[i] * 0;
    const float inverse = FastDivide(1.0f, largest * (1.0f / 127));
    Input x = {{}, {}, largest * (1.0f / 127) + poison};
#pragma unroll
    for (int i = 0; i < kRun / 4; ++i) {
      uint32_t bits[4];  // Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits.
#pragma unroll
      for (int j = 0; j < 4; ++j)
        bits[j] = BitCast<uint32_t>(values[4 * i + j] * inverse + 12582912.0f);
      x.codes[i] = PermuteBytes(PermuteBytes(bits[0], bits[1], 0x40),
                                PermuteBytes(bits[2], bits[3], 0x40), 0x5410);
      x.sums[i / kGroupWords] = DotBytes(x.codes[i], 0x01010101, x.sums[i / kGroupWords]);
    }
    return x;
  }

  JK_DEVICE void Read(const LinearArgs& args, uint32_t row, uint32_t piece) {
    weights.Read(args.quantized, row, piece);
  }

  JK_DEVICE float AddDot(const Input& x, float sum) const {
#pragma unroll
    for (int group = 0; group < F::kRunGroups; ++group) {
      int dot = -F::kZero * x.sums[group];
#pragma unroll
      for (int i = group * kGroupWords; i < (group + 1) * kGroupWords; ++i) {
        dot = DotBytes(weights.Word(i), x.codes[i], dot);
      }
      const GroupScale w = weights.header.Scale(group);
      sum += (F::kHasMinimum ? w.scale * dot - w.minimum * x.sums[group] : w.scale * dot) * x.scale;
    }
    return sum;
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

// Rounds as a stored result would be.
JK_DEVICE float RoundTo(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  const uint32_t bits = Narrow(dtype, value);
  return dtype == DType::kBFloat16 ? UnpackPair<BFloat16>(bits).x : UnpackPair<Float16>(bits).x;
}

// The blockDim.x threads with one threadIdx.y share kRows rows: two halves that adjoin, or with
// SwiGLU, the gates and their partners.
template <typename T, typename Piece>
__global__ void __launch_bounds__(kThreads, Piece::kResidentBlocks)
    MatvecKernel(const LinearArgs args) {
  constexpr int kRows = Piece::kRows, kHalf = kRows / 2;
  const uint32_t outputs = args.gated ? kHalf : kRows,
                 width = args.gated ? args.rows / 2 : args.rows;
  const uint32_t first = (blockIdx.x * blockDim.y + threadIdx.y) * outputs;
  const uint32_t second = first + (args.gated ? width : kHalf), last = args.rows - 1;
  const uint32_t pieces = static_cast<uint32_t>(args.width) / Piece::kValues;

  float sums[kRows] = {};
#pragma unroll 1
  for (uint32_t piece = threadIdx.x; piece < pieces; piece += blockDim.x) {
    // Loads come back in order, so asking for x first lets its rounding overlap the wait.
    const auto stored_x =
        LoadPacked<Piece::kValues>(static_cast<const T*>(args.x.data) + piece * Piece::kValues);
    Piece weights[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      weights[i].Read(args, Min((i < kHalf ? first : second) + i % kHalf, last), piece);
    }
    const typename Piece::Input x = Piece::Prepare(Unpack(stored_x));
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums[i] = weights[i].AddDot(x, sums[i]);
  }

  __shared__ float all_partials[kThreads / kWarpSize][kRows];
  const int warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const auto partials = all_partials + threadIdx.y * warps;
  const float partial = ScatterSums(sums);
  if (lane % (kWarpSize / kRows) == 0) {
    partials[threadIdx.x / kWarpSize][lane / (kWarpSize / kRows)] = partial;
  }
  __syncthreads();
  const uint32_t i = threadIdx.x;
  if (i >= outputs || first + i >= width) return;
  float y = 0, up = 0;
#pragma unroll
  for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
    if (warp < warps) y += partials[warp][i], up += partials[warp][i | kHalf];
  }
  y = WithBias(args, first + i, y);
  if (args.gated) {
    const float gate = RoundTo(args.y_dtype, y);
    y = gate * FastDivide(1.0f, 1.0f + FastExp2(gate * -1.44269504f)) *
        RoundTo(args.y_dtype, WithBias(args, second + i, up));
  }
  StoreResult(args, first + i, y);
}

template <typename T, typename Piece>
void LaunchMatvec(const Device& device, const LinearArgs& args) {
  const int64_t pieces = args.width / Piece::kValues;
  const int threads = CeilDiv(CeilDiv(pieces, CeilDiv(pieces, kThreads)), kWarpSize) * kWarpSize;
  const dim3 block(threads, kThreads / threads);
  Launch(MatvecKernel<T, Piece>, {Blocks(args.rows, Piece::kRows * block.y), block}, device, args);
}

}  // namespace

void Matvec(const Device& device, const LinearArgs& args) {
  VisitFloat(args.x.dtype, [&](auto x_type) {
    using T = decltype(x_type);
    if (args.dense) {
      Require(args.width % 8 == 0 && Aligned(args.dense.data), "the weight is misaligned");
      Require(args.rows * args.width / 8 <= UINT32_MAX, "the weight is too large");
      VisitFloat(args.dense.dtype, [&](auto weight_type) {
        LaunchMatvec<T, DensePiece<decltype(weight_type)>>(device, args);
      });
    } else {
      VisitFormat(args.quantized.qtype, [&](auto format) {
        LaunchMatvec<T, QuantizedPiece<decltype(format)>>(device, args);
      });
    }
  });
}

}  // namespace jk::gpu
