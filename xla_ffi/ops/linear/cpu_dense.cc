// Dense weights, widened to float32 as they are read.
#include "cpu/transpose.h"
#include "ops/linear/cpu.h"

namespace jk::cpu {
namespace {

void ToFloats(AnyFloats x, int64_t offset, int64_t count, float* to) {
  ForVectors(count, [&](int64_t i, auto lanes)
                        JK_LAMBDA { Store(to + i, Load(x, offset + i, lanes), lanes); });
}

template <typename W>
JK_INLINE float Dot(const W* w, const float* x, int64_t width) {
  constexpr int kStep = 4 * kLanes;
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + kStep <= width; i += kStep) {
    for (size_t line = 0; line < kStep; line += 64 / sizeof(W)) PrefetchAhead(w + i + line);
    for (int j = 0; j < 4; ++j) sums[j] += Load(w + i + j * kLanes) * Load(x + i + j * kLanes);
  }
  Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  ForVectors(width - i, [&](int64_t j, auto lanes)
                            JK_LAMBDA { sum += Load(w + i + j, lanes) * Load(x + i + j, lanes); });
  return Sum(sum);
}

struct Panel {
  // The sums of kTokens tokens take three quarters of the vector registers.
  static constexpr int kTokens = kLanes == 16 ? 12 : 6, kColumns = 4096 / kPanelRows;
  struct Input {
    float values[kRun];
  };
  PanelColumn weights[kColumns];
};

void Convert(AnyFloats x, int64_t offset, int columns, Panel::Input& input) {
  if (columns < kRun) input = {};
  ToFloats(x, offset, columns, input.values);
}

template <typename W>
void Pack(const LinearArgs& args, int64_t row, int64_t column, int columns, Panel& panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const W* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const int64_t source = Min(row + v * kLanes + i, args.rows - 1);
      rows[i] = static_cast<const W*>(args.dense.data) + source * args.width + column;
      // The same columns of the next panel.
      for (int k = 0; k < columns; k += 64 / sizeof(W)) {
        __builtin_prefetch(rows[i] + kPanelRows * args.width + k, 0, 2);
      }
    }
    ForVectors(columns, [&](int64_t k, auto lanes) JK_LAMBDA {
      Transpose([&](int i) JK_LAMBDA { return Load(rows[i] + k, lanes); },
                [&](int j, Floats values) JK_LAMBDA { panel.weights[k + j][v] = values; });
    });
  }
  std::memset(panel.weights + columns, 0, (-columns & (kRun - 1)) * sizeof(panel.weights[0]));
}

void Multiply(const Panel& panel, const Panel::Input* x, int columns, PanelColumn* totals) {
  Floats sums[Panel::kTokens][kPanelVectors] = {};
  for (int first = 0; first < columns; first += kRun, x += Panel::kTokens) {
#pragma GCC unroll 4
    for (int k = 0; k < kRun; ++k) {
#pragma GCC unroll 12
      for (int t = 0; t < Panel::kTokens; ++t) {
        for (int v = 0; v < kPanelVectors; ++v) {
          sums[t][v] += panel.weights[first + k][v] * x[t].values[k];
        }
      }
    }
  }
#pragma GCC unroll 12
  for (int t = 0; t < Panel::kTokens; ++t) {
    for (int v = 0; v < kPanelVectors; ++v) totals[t][v] += sums[t][v];
  }
}

}  // namespace

void DenseLinear(const Device& device, const LinearArgs& args) {
  VisitFloat(args.dense.dtype, [&](auto type) {
    using W = decltype(type);
    if (args.tokens > kMaxMatvecTokens) {
      return Matmul<Panel>(device, args, {Convert, Pack<W>, Multiply});
    }
    const int64_t width = args.width;
    const W* weight = static_cast<const W*>(args.dense.data);
    float* x = args.Scratch<float>(args.tokens * width);
    ToFloats(args.x, 0, args.tokens * width, x);
    Matvec(device, args, [=](int token, int64_t row) JK_LAMBDA {
      return Dot(weight + row * width, x + token * width, width);
    });
  });
}

}  // namespace jk::cpu
