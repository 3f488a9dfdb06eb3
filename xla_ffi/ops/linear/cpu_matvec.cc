// Quantised weights times a few tokens, with each row read where it lies. For each group,
//   w . x = scale * x_scale * (codes . x_codes) - (scale * zero + minimum) * sum(x).
#include "ops/linear/cpu.h"
#include "ops/linear/cpu_activations.h"

namespace jk::cpu {
namespace {

struct Activations {
  const int8_t* codes;
  const float* scales;  // one for each of the weight's groups
  const float* sums;
};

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
  constexpr int kStep = 8, kStepGroups = kStep * F::kRunGroups;  // in runs
  constexpr bool kHasOffset = F::kZero != 0 || F::kHasMinimum;
  const int64_t first = row * matrix.runs;
  RunFloats sums[4] = {}, offsets{};
  int64_t run = 0;
  for (; run + kStep <= matrix.runs; run += kStep) {
    for (int line = 0; line < kStep * F::kLowBytes; line += 64) {
      PrefetchAhead(matrix.codes + (first + run) * F::kLowBytes + line);
    }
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
    asm("" : "+m"(scales));  // A broadcast from memory is free; one from a register is not.
#pragma GCC unroll 8
    for (int i = 0; i < kStep; ++i) {
      sums[i % 4] = AddRun<F>(sums[i % 4], matrix, first + run + i, x.codes + (run + i) * kRun,
                              scales + i * F::kRunGroups);
    }
  }
  RunFloats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]) - offsets;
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
__attribute__((noinline)) Activations Round(const LinearArgs& args) {
  constexpr int kRunGroups = kRun / kGroup;
  const int64_t runs = args.tokens * args.quantized.runs, groups = runs * kRunGroups;
  int8_t* codes = args.Scratch<int8_t>(runs * kRun + 2 * groups * sizeof(float));
  float *scales = reinterpret_cast<float*>(codes + runs * kRun), *sums = scales + groups;
  for (int64_t run = 0; run < runs; ++run) {
    const RunScale rounded = RoundRun<kGroup>(args.x, run * kRun, codes + run * kRun);
    for (int i = 0; i < kRunGroups; ++i) {
      scales[run * kRunGroups + i] = rounded.scale, sums[run * kRunGroups + i] = rounded.sums[i];
    }
  }
  return {codes, scales, sums};
}

}  // namespace

void QuantizedMatvec(const Device& device, const LinearArgs& args) {
  VisitFormat(args.quantized.qtype, [&](auto format) {
    using F = decltype(format);
    const QuantizedMatrix matrix = args.quantized;
    const Activations x = Round<F::kGroup>(args);
    Matvec(device, args, [=](int token, int64_t row) JK_LAMBDA {
      const int64_t run = token * matrix.runs, group = run * F::kRunGroups;
      return Dot<F>(matrix, row, {x.codes + run * kRun, x.scales + group, x.sums + group});
    });
  });
}

}  // namespace jk::cpu
