// Quantised weights times many tokens. A panel holds the codes as bytes, four columns of one row to
// a lane, so the formats differ only in how a panel is packed and in how large a code may be.
#include "cpu/transpose.h"
#include "ops/linear/cpu.h"
#include "ops/linear/cpu_activations.h"

namespace jk::cpu {
namespace {

struct Panel {
  static constexpr int kTokens = kLanes == 16 ? 8 : 4, kColumns = kLanes == 16 ? 512 : 1024;
  static constexpr int kMaxGroups = kColumns / 16;
  struct Input : RunScale {
    int32_t codes[kRun / 4];
  };
  PanelColumn codes[kColumns / 4];
  // w = scale * code - offset
  PanelColumn scales[kMaxGroups], offsets[kMaxGroups];
};
static_assert(sizeof(Panel::Input) <= kCpuInt8RunBytes);

template <int kGroup>
void Convert(AnyFloats x, int64_t offset, int, Panel::Input& input) {
  static_cast<RunScale&>(input) =
      RoundRun<kGroup>(x, offset, reinterpret_cast<int8_t*>(input.codes));
}

// Moves `count` words of each of kLanes rows to the lanes of to[.][vector].
__attribute__((noinline)) void TransposeWords(const float* rows, int stride, int count,
                                              PanelColumn* to, int vector) {
  for (int k = 0; k < count; k += kLanes) {
    Transpose([&](int i) JK_LAMBDA { return Load(rows + i * stride + k); },
              [&](int j, Floats words) JK_LAMBDA { to[k + j][vector] = words; });
  }
}

template <typename F, typename Product>
void Pack(const LinearArgs& args, int64_t row, int64_t column, int columns, Panel& panel) {
  constexpr int kAdded = F::kLevels == Levels::kLinear ? 0 : Product::kOffset;
  constexpr float kZero = F::kZero + kAdded;
  constexpr int kWords = Panel::kColumns / 4, kGroups = Panel::kMaxGroups;
  const QuantizedMatrix matrix = args.quantized;
  const int runs = columns / kRun, groups = runs * F::kRunGroups;
  alignas(64) float codes[kLanes][kWords], scales[kLanes][kGroups], offsets[kLanes][kGroups];
  for (int v = 0; v < kPanelVectors; ++v) {
    for (int i = 0; i < kLanes; ++i) {
      const int64_t first = Min(row + v * kLanes + i, args.rows - 1) * matrix.runs + column / kRun;
      const int64_t next = first + kPanelRows * matrix.runs;  // in the next panel
      for (int run = 0; run < runs; ++run) {
        __builtin_prefetch(matrix.codes + (next + run) * F::kLowBytes, 0, 2);
        for (int part = 0; part < kRunParts; ++part) {
          const RunBytes bytes = RunBytes(ReadCodes<F>(matrix, first + run, part));
          Write(&codes[i][run * 8 + part * kRunLanes], bytes + uint8_t{kAdded});
        }
      }
      __builtin_prefetch(matrix.scales + next / F::kBlockRuns * F::kHeaderBytes, 0, 2);
      int group = 0;
      for (; group + kRunLanes <= groups; group += kRunLanes) {
        const GroupScales w = ReadScales<F>(matrix, first * F::kRunGroups + group);
        Write(&scales[i][group], w.scale);
        Write(&offsets[i][group], w.scale * kZero + w.minimum);
      }
      for (; F::kBlockRuns == 1 && group < groups; ++group) {
        const GroupScale w = ReadScale<F>(matrix, first + group);
        scales[i][group] = w.scale, offsets[i][group] = w.scale * kZero + w.minimum;
      }
    }
    TransposeWords(codes[0], kWords, columns / 4, panel.codes, v);
    TransposeWords(scales[0], kGroups, groups, panel.scales, v);
    TransposeWords(offsets[0], kGroups, groups, panel.offsets, v);
  }
}

template <typename Product, int kGroup, bool kHasOffset>
void Multiply(const Panel& panel, const Panel::Input* inputs, int columns, PanelColumn* sums) {
  constexpr int kTokens = Panel::kTokens, kSteps = kGroup / 4, kRunGroups = kRun / kGroup;
  constexpr int kDepth = Min(Product::kDepth, kSteps);
  for (int group = 0; group < columns / kGroup; ++group) {
    const Panel::Input* x = inputs + group / kRunGroups * kTokens;
    const int half = group % kRunGroups;
    Ints dots[kTokens][kPanelVectors] = {};
#pragma GCC unroll 8
    for (int first = 0; first < kSteps; first += kDepth) {
      Ints partial[kTokens][kPanelVectors] = {};
#pragma GCC unroll 8
      for (int step = first; step < first + kDepth; ++step) {
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) {
          const Ints four = x[t].codes[half * kSteps + step] - Ints{};
          for (int v = 0; v < kPanelVectors; ++v) {
            const Ints w = Ints(panel.codes[group * kSteps + step][v]);
            partial[t][v] = Product::Add(partial[t][v], w, four);
            if (step + 1 < first + kDepth) {
              KeepInRegister(partial[t][v]);
            } else {
              dots[t][v] += Product::Widen(partial[t][v]);
              KeepInRegister(dots[t][v]);
            }
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats sum = sums[t][v];
        sum += __builtin_convertvector(dots[t][v], Floats) * panel.scales[group][v] * x[t].scale;
        if (kHasOffset) sum -= panel.offsets[group][v] * x[t].sums[half];
        sums[t][v] = sum;
      }
    }
  }
}

template <typename F, typename Product>
TiledKernel<Panel> KernelFor() {
  constexpr bool kHasOffset = F::kLevels == Levels::kLinear || Product::kOffset != 0;
  return {Convert<F::kGroup>, Pack<F, Product>, Multiply<Product, F::kGroup, kHasOffset>};
}

}  // namespace

void QuantizedMatmul(const Device& device, const LinearArgs& args) {
  TiledKernel<Panel> kernel;
  VisitIntegerFormat(args.quantized.qtype, [&](auto format) {
    using F = decltype(format);
    kernel = KernelFor<F, ProductFor<F>>();
#if defined(__AVX512F__)
    if (VnniProduct::Supported()) kernel = KernelFor<F, VnniProduct>();
#endif
  });
  Matmul(device, args, kernel);
}

}  // namespace jk::cpu
