// Quantised weights times a few tokens, with each row read where it lies. For each group,
//   w . x = scale * x_scale * (codes . x_codes) - (scale * zero + minimum) * sum(x).
#include <algorithm>

#include "ops/linear/cpu.h"
#include "ops/linear/cpu_activations.h"

namespace jk::cpu {
namespace {

struct Activations {
  const int8_t* codes;
  const float* scales;  // one for each of the weight's groups
  const float* sums;
};

constexpr int kStep = 8;  // runs

#if defined(__AVX2__)
// Plain 4-bit codes are read two runs to a vector, in which the low nibbles are the first halves of
// both. In whole steps the activations are stored likewise.
template <typename F>
constexpr bool kPaired = F::kLowBits == 4 && F::kHighBits == 0 && F::kLevels == Levels::kLinear;

// Lane i is the dot product of run i of a step. A lane's sum is packed into int16 while it has at
// most 16 products, each at most 15 * 127.
JK_INLINE RunFloats PairedDots(const uint8_t* codes, const int8_t* x) {
  const auto widen = [](__m256i v) JK_LAMBDA { return _mm256_madd_epi16(v, _mm256_set1_epi16(1)); };
  const auto join = [&](__m256i a, __m256i b) JK_LAMBDA { return widen(_mm256_packs_epi32(a, b)); };
  const auto pair = [&](int i) JK_LAMBDA {
    const RunUints w = Read<RunUints>(codes + i * kRun);
    const int8_t* both = x + 2 * i * kRun;
    return widen(
        _mm256_add_epi16(__m256i(PairProducts(w & 0x0f0f0f0f, Read<RunUints>(both))),
                         __m256i(PairProducts(w >> 4 & 0x0f0f0f0f, Read<RunUints>(both + kRun)))));
  };
  const __m256i even_then_odd = join(join(pair(0), pair(1)), join(pair(2), pair(3)));
  return _mm256_cvtepi32_ps(
      _mm256_permutevar8x32_epi32(even_then_odd, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
#else
template <typename F>
constexpr bool kPaired = false;
#endif

// Adds one run's products to `sum`. `scales` are those of its groups, times the activations'.
template <typename F>
JK_INLINE RunFloats AddRun(RunFloats sum, const QuantizedMatrix& matrix, int64_t run,
                           const int8_t* x, const float* scales) {
  using Product = ProductFor<F>;
  for (int part = 0; part < kRunParts; ++part) {
    const RunInts dots = Product::Widen(Product::Add(RunInts{}, ReadCodes<F>(matrix, run, part),
                                                     Read<RunInts>(x + part * sizeof(RunInts))));
    RunFloats scale = scales[part * F::kRunGroups / kRunParts] - RunFloats{};
#if defined(__AVX2__)
    if (F::kRunGroups == 2) scale = _mm256_blend_ps(scale, _mm256_set1_ps(scales[1]), 0xf0);
#endif
    sum += __builtin_convertvector(dots, RunFloats) * scale;
  }
  return sum;
}

template <typename F>
JK_INLINE float Dot(const QuantizedMatrix& matrix, int64_t row, const Activations& x) {
  constexpr int kStepGroups = kStep * F::kRunGroups;
  constexpr bool kHasOffset = F::kZero != 0 || F::kHasMinimum;
  const int64_t first = row * matrix.runs;
  RunFloats sums[4] = {}, offsets{};
  int64_t run = 0;
  for (; run + kStep <= matrix.runs; run += kStep) {
    PrefetchLinesAhead<kStep * F::kLowBytes>(matrix.codes + (first + run) * F::kLowBytes);
    if (F::kHighBits) PrefetchAhead(matrix.high_bits + (first + run) * F::kHighBytes);
    PrefetchAhead(matrix.scales + (first + run) / F::kBlockRuns * F::kHeaderBytes);

    float scales[kStepGroups];
    for (int i = 0; i < kStepGroups; i += kRunLanes) {
      const int64_t group = run * F::kRunGroups + i;
      const GroupScales w = ReadScales<F>(matrix, first * F::kRunGroups + group);
      Write(scales + i, w.scale * Read<RunFloats>(x.scales + group));
      const RunFloats offset = F::kHasMinimum ? w.minimum : w.scale * float{F::kZero};
      if (kHasOffset) offsets += offset * Read<RunFloats>(x.sums + group);
    }
#if defined(__AVX2__)
    if constexpr (kPaired<F>) {
      const uint8_t* codes = matrix.codes + (first + run) * F::kLowBytes;
      sums[0] += PairedDots(codes, x.codes + run * kRun) * Read<RunFloats>(scales);
      continue;
    }
#endif
    asm("" : "+m"(scales));  // A broadcast from memory is free; one from a register is not.
#pragma GCC unroll 8
    for (int i = 0; i < kStep; ++i) {
      sums[i % 4] = AddRun<F>(sums[i % 4], matrix, first + run + i, x.codes + (run + i) * kRun,
                              scales + i * F::kRunGroups);
    }
  }
  RunFloats sum = (kPaired<F> ? sums[0] : (sums[0] + sums[1]) + (sums[2] + sums[3])) - offsets;
  float total = 0;
  if constexpr (F::kBlockRuns == 1) {
    for (; run < matrix.runs; ++run) {
      PrefetchAhead(matrix.codes + (first + run) * F::kLowBytes);
      const GroupScale w = ReadScale<F>(matrix, first + run);
      const float scale = w.scale * x.scales[run];
      sum = AddRun<F>(sum, matrix, first + run, x.codes + run * kRun, &scale);
      if (kHasOffset) total -= (F::kHasMinimum ? w.minimum : w.scale * F::kZero) * x.sums[run];
    }
  }
  using Quad = VectorOf<float, 16>::Type;
  Quad quad = Read<Quad>(&sum);
  if (kRunLanes == 8) quad += Read<Quad>(reinterpret_cast<const Quad*>(&sum) + kRunLanes / 8);
  return total + ((quad[0] + quad[2]) + (quad[1] + quad[3]));
}

template <int kGroup>
__attribute__((noinline)) Activations Round(const LinearArgs& args, bool paired) {
  constexpr int kRunGroups = kRun / kGroup;
  static_assert(kRun + 2 * kRunGroups * sizeof(float) <= kCpuInt8RunBytes);
  const int64_t runs = args.tokens * args.quantized.runs, groups = runs * kRunGroups;
  int8_t* codes = args.Scratch<int8_t>(runs * kRun + 2 * groups * sizeof(float));
  float *scales = reinterpret_cast<float*>(codes + runs * kRun), *sums = scales + groups;
  for (int64_t run = 0, next = 0; run < runs; ++run, next += kRun) {
    if (run % args.quantized.runs == 0)
      next = args.order.Input(run / args.quantized.runs) * args.width;
    const RunScale rounded = RoundRun<kGroup>(args.x, next, codes + run * kRun);
    for (int i = 0; i < kRunGroups; ++i) {
      scales[run * kRunGroups + i] = rounded.scale, sums[run * kRunGroups + i] = rounded.sums[i];
    }
  }
  for (int token = 0; paired && token < args.tokens; ++token) {
    int8_t* row = codes + token * args.width;
    for (int64_t run = 0; run < args.quantized.runs / kStep * kStep; run += 2) {
      int8_t* middle = row + (run + 1) * kRun;
      std::swap_ranges(middle - kRun / 2, middle, middle);
    }
  }
  return {codes, scales, sums};
}

}  // namespace

void QuantizedMatvec(const Device& device, const LinearArgs& args) {
  VisitIntegerFormat(args.quantized.qtype, [&](auto format) {
    using F = decltype(format);
    const QuantizedMatrix matrix = args.quantized;
    const Activations x = Round<F::kGroup>(args, kPaired<F>);
    Matvec(device, args, [=](int token, int64_t a, int64_t b) JK_LAMBDA {
      const int64_t run = token * matrix.runs, group = run * F::kRunGroups;
      const Activations own = {x.codes + run * kRun, x.scales + group, x.sums + group};
      float dots[2];
#pragma GCC unroll 1
      for (int i = 0; i < 2; ++i) dots[i] = Dot<F>(matrix, i ? b : a, own);
      return std::pair(dots[0], dots[1]);
    });
  });
}

}  // namespace jk::cpu
