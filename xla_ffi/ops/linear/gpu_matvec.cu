// Quantised weights times one token. Each block rounds x to int8 in shared memory, so no kernel has
// to come before this one, and stays for many rows to spread that cost. A warp takes whole rows.
#include "ops/linear/gpu.h"

namespace jk::gpu {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kLoads = 8;  // runs that a lane asks for at once
constexpr int kRunChunks = kRun / kChunk;

struct alignas(8) RunSummary {
  float scale;      // NaN if any x is not finite
  int16_t sums[2];  // of each half's codes
};

// x as int8. The halves of the runs lie apart, so that lanes read them without bank conflicts.
struct RoundedInput {
  using Half = Packed<uint8_t, kRun / 2>;
  static constexpr int kRunBytes = kRun + sizeof(RunSummary);
  uint32_t runs;

  JK_DEVICE Half& Codes(uint32_t run, int half) const {
    return DynamicShared<Half>()[half * runs + run];
  }
  JK_DEVICE RunSummary& Summary(uint32_t run) const {
    return reinterpret_cast<RunSummary*>(&Codes(0, 2))[run];
  }

  // Neighbouring lanes hold the chunks of a run. The whole warp must call it.
  JK_DEVICE void Put(uint32_t chunk, const Floats<kChunk>& x) const {
    uint32_t magnitude = BitCast<uint32_t>(1e-35f);  // As an integer, NaN is the largest.
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      magnitude = Max(magnitude, BitCast<uint32_t>(x[i]) & 0x7fffffff);
    magnitude = WarpReduce(magnitude, Greatest{}, kRunChunks);
    const float scale = BitCast<float>(magnitude) * (1.0f / 127), inverse = FastDivide(1.0f, scale);
    Packed<uint8_t, kChunk> codes;
    int sum = 0;
#pragma unroll
    for (int word = 0; word < kChunk / 4; ++word) {
      uint32_t bits[4];  // Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits.
#pragma unroll
      for (int i = 0; i < 4; ++i)
        bits[i] = BitCast<uint32_t>(x[4 * word + i] * inverse + 12582912.0f);
      codes.words[word] = PermuteBytes(PermuteBytes(bits[0], bits[1], 0x40),
                                       PermuteBytes(bits[2], bits[3], 0x40), 0x5410);
      sum = DotBytes(codes.words[word], 0x01010101, sum);
    }
    sum += ShuffleXor(sum, 1);
    const uint32_t run = chunk / kRunChunks, half = chunk / 2 % 2;
    if (run >= runs) return;
    StorePacked(reinterpret_cast<uint8_t*>(&Codes(run, half)) + chunk % 2 * kChunk, codes);
    if (chunk % 2 == 0) Summary(run).sums[half] = sum;
    if (chunk % kRunChunks == 0) Summary(run).scale = scale + scale * 0;
  }

  // Returns this thread's part of the sum of squares.
  template <typename T>
  JK_DEVICE float Fill(const LinearArgs& args) const {
    constexpr int kChunksInFlight = 4 / sizeof(T);
    const uint32_t chunks = runs * kRunChunks;
    float squares = 0;
#pragma unroll 1
    for (uint32_t start = 0; start < chunks; start += kChunksInFlight * kThreads) {
      const auto chunk = [&](int i) { return start + i * kThreads + threadIdx.x; };
      InputChunk<T> inputs[kChunksInFlight];
#pragma unroll
      for (int i = 0; i < kChunksInFlight; ++i) inputs[i].Read(args, Min(chunk(i), chunks - 1));
#pragma unroll
      for (int i = 0; i < kChunksInFlight; ++i) {
        float own = 0;
        Put(chunk(i), inputs[i].Weighted(args, own));
        if (chunk(i) < chunks) squares += own;
      }
    }
    return squares;
  }
};

template <typename F>
JK_DEVICE float DotRun(const StoredRun<F>& weights, const RoundedInput::Half (&codes)[2],
                       RunSummary x) {
  constexpr int kGroupWords = F::kGroup / 4;
  float total = 0;
#pragma unroll
  for (int group = 0; group < F::kRunGroups; ++group) {
    const int sum = F::kRunGroups == 1 ? x.sums[0] + x.sums[1] : x.sums[group];
    int dot = -F::kZero * sum;
#pragma unroll
    for (int i = group * kGroupWords; i < (group + 1) * kGroupWords; ++i) {
      dot = DotBytes(weights.Word(i), codes[i / 4].words[i % 4], dot);
    }
    const GroupScale w = weights.header.Scale(group);
    total += F::kHasMinimum ? w.scale * dot - w.minimum * sum : w.scale * dot;
  }
  return total * x.scale;
}

// Narrow codes need fewer registers, and more blocks to keep as many bytes in flight.
template <typename F>
constexpr int kResidentBlocks =
    F::kLowBits + F::kHighBits <= 4 && !F::kHasTable && F::kFactorBytes < 2 ? 3 : 2;

// A warp's kRows rows at a time are two halves that adjoin, or gates and their partners.
template <typename F, int kRows>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<F>)
    MatvecKernel(const LinearArgs args) {
  constexpr int kHalf = kRows / 2, kTrips = kLoads / kRows, kRowLanes = kWarpSize / kRows;
  AdmitNextKernel();
  const uint32_t lane = threadIdx.x % kWarpSize, runs = args.quantized.runs;
  const uint32_t outputs = args.Outputs(), own_outputs = args.activation ? kHalf : kRows;
  uint32_t first = (blockIdx.x * kWarps + threadIdx.x / kWarpSize) * own_outputs, start = 0;

  StoredRun<F> weights[kTrips][kRows];
  const auto read_weights = [&] {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int trip = i % kTrips, r = i / kTrips;
      const uint32_t row = first + r % kHalf + (r < kHalf ? 0 : args.activation ? outputs : kHalf);
      const uint32_t run = start + trip * kWarpSize + lane;
      if (run < runs) weights[trip][r].Read(args.quantized, Min<uint32_t>(row, args.rows - 1), run);
    }
  };
  read_weights();
  PrefetchNorm(args);
  AwaitEarlierKernels();

  const RoundedInput x{runs};
  float squares = args.x.dtype == DType::kFloat32    ? x.Fill<float>(args)
                  : args.x.dtype == DType::kBFloat16 ? x.Fill<BFloat16>(args)
                                                     : x.Fill<Float16>(args);
  if (args.norm) squares = BlockReduce<kThreads>(squares, Plus{});
  __syncthreads();

  float sums[kRows] = {};
#pragma unroll 1
  while (first < outputs) {
    const bool ends = start + kTrips * kWarpSize >= runs;
    const bool finishes = ends && lane % kRowLanes == 0 && lane / kRowLanes < own_outputs;
    const Results<1> result(args, 0, first + lane / kRowLanes, finishes);
#pragma unroll
    for (int trip = 0; trip < kTrips; ++trip) {
      if (const uint32_t run = start + trip * kWarpSize + lane; run < runs) {
        const RoundedInput::Half codes[2] = {x.Codes(run, 0), x.Codes(run, 1)};
        const RunSummary summary = x.Summary(run);
#pragma unroll
        for (int r = 0; r < kRows; ++r) sums[r] += DotRun(weights[trip][r], codes, summary);
      }
    }
    start = ends ? 0 : start + kTrips * kWarpSize;
    if (ends) first += gridDim.x * kWarps * own_outputs;
    if (first < outputs) read_weights();
    if (!ends) continue;
    const float sum = ScatterSums(sums), partner = ShuffleXor(sum, kWarpSize / 2);
    if (result) result.Finish(args, {{{sum}}, {{partner}}, squares});
#pragma unroll
    for (float& spent : sums) spent = 0;
  }
}

template <typename F, int kRows>
void LaunchMatvec(const Device& device, const LinearArgs& args) {
  const int64_t shares = CeilDiv(args.rows, kRows * kWarps);
  const int64_t rounds = CeilDiv(shares, kResidentBlocks<F> * Multiprocessors());
  const size_t shared_bytes = args.quantized.runs * RoundedInput::kRunBytes;
  LaunchEarly(MatvecKernel<F, kRows>, {Blocks(shares, rounds), kThreads, shared_bytes}, device,
              args);
}

}  // namespace

void QuantizedMatvec(const Device& device, const LinearArgs& args) {
  Require(args.tokens == 1, "a GPU rounds only a single token to int8");
  VisitIntegerFormat(args.quantized.qtype, [&](auto format) {
    // A short row leaves a lane too little to ask for.
    if (args.quantized.runs <= kWarpSize) return LaunchMatvec<decltype(format), 8>(device, args);
    LaunchMatvec<decltype(format), 2>(device, args);
  });
}

}  // namespace jk::gpu
