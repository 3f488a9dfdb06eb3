#include "gpu/blocks.h"
#include "gpu/index.h"
#include "ops/dequantize/dequantize.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kThreads = 128, kOctets = 4;  // A thread takes kOctets times eight values.

// The two words of a plane of kBits-bit fields that hold an octet of a run.
template <int kBits>
JK_DEVICE Packed<uint8_t, 8> ReadWords(const uint8_t* plane, uint32_t row, uint32_t runs,
                                       uint32_t octet) {
  const uint8_t* run = Locate<4 * kBits>(plane, row, runs, octet / 4);
  if constexpr (kBits == 0) {
    return {};
  } else if constexpr (kBits == 1) {
    const uint32_t word = LoadPacked<4>(run).words[0];
    return {{word, word}};
  } else {
    return LoadPacked<8>(run + 8 * octet % (4 * kBits));
  }
}

// A row takes `pieces` blocks.
template <typename F>
__global__ void __launch_bounds__(kThreads)
    DequantizeKernel(const DequantizeArgs args, Divisor pieces) {
  const QuantizedMatrix& matrix = args.matrix;
  const uint32_t index = pieces.Quotient(blockIdx.x), octets = 4 * matrix.runs;
  const uint32_t first = (blockIdx.x - index * pieces.value) * kOctets * kThreads + threadIdx.x;
  const int64_t row = args.Row(index);
  const bool valid = InRange(row, matrix.rows);

  Packed<uint8_t, 8> low[kOctets] = {}, high[kOctets] = {};
  RunHeader<F> headers[kOctets] = {};
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    const uint32_t octet = first + i * kThreads;
    if (!valid || octet >= octets) break;
    low[i] = ReadWords<F::kLowBits>(matrix.codes, row, matrix.runs, octet);
    high[i] = ReadWords<F::kHighBits>(matrix.high_bits, row, matrix.runs, octet);
    headers[i].Read(matrix, row, octet / 4);
  }
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    const uint32_t octet = first + i * kThreads;
    if (octet >= octets) break;
    const int word = 2 * (threadIdx.x % 4);
    const GroupScale w = headers[i].Scale(4 * word / F::kGroup);
    const float scale = valid ? w.scale * args.scale : NaN(), minimum = w.minimum * args.scale;
    Floats<8> values;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint32_t codes = DecodeWord<F>(low[i].words[j / 4], high[i].words[j / 4], word + j / 4);
      values[j] = (BiasedLevel<F>(codes, j % 4) - kByteBias<F>)*scale - minimum;
    }
    const int64_t offset = 8 * (int64_t{index} * octets + octet);
    if (args.dtype == DType::kBFloat16) {
      Store(static_cast<BFloat16*>(args.y) + offset, values);
    } else if (args.dtype == DType::kFloat16) {
      Store(static_cast<Float16*>(args.y) + offset, values);
    } else {
      Store(static_cast<float*>(args.y) + offset, values);
    }
  }
}

}  // namespace

void Dequantize(const Device& device, const DequantizeArgs& args) {
  RequireGpuLayout(args.matrix);
  Require(Aligned(args.y), "the result is misaligned");
  const unsigned pieces = Blocks(4 * args.matrix.runs, kOctets * kThreads);
  VisitFormat(args.matrix.qtype, [&](auto format) {
    Launch(DequantizeKernel<decltype(format)>, {Blocks(args.count * pieces, 1), kThreads}, device,
           args, Divisor(pieces));
  });
}

}  // namespace jk
