// Dense weights, widened to float32 as they are read.
#include "cpu/transpose.h"
#include "cpu/two.h"
#include "ops/linear/cpu.h"

namespace jk::cpu {
namespace {

void ToFloats(AnyFloats x, int64_t offset, int64_t count, float* to) {
  ForVectors(count, [&](int64_t i, auto lanes)
                        JK_LAMBDA { Store(to + i, Load(x, offset + i, lanes), lanes); });
}

constexpr int kStep = 4 * kLanes;

// Puts the whole steps of x in the order in which LoadTwo gives bfloat16 weights.
void EvenThenOdd(float* x, int64_t width) {
  for (float* end = x + width / kStep * kStep; x < end; x += 2 * kLanes) {
    float two[2 * kLanes];
    std::memcpy(two, x, sizeof(two));
    for (int i = 0; i < kLanes; ++i) x[i] = two[2 * i], x[kLanes + i] = two[2 * i + 1];
  }
}

template <typename W>
JK_INLINE std::pair<float, float> Dots(const W* const (&rows)[2], const float* x, int64_t width) {
  Floats sums[2][4] = {};
  int64_t i = 0;
  for (; i + kStep <= width; i += kStep) {
#pragma GCC unroll 2
    for (int r = 0; r < 2; ++r) {
      const W* w = rows[r] + i;
      for (size_t line = 0; line < kStep; line += 64 / sizeof(W)) PrefetchAhead(w + line);
      for (int j = 0; j < 4; j += 2) {
        const Two a = LoadTwo(w + j * kLanes), b = LoadTwo(x + i + j * kLanes);
        sums[r][j] += a.a * b.a, sums[r][j + 1] += a.b * b.b;
      }
    }
  }
  const auto finish = [&](int r) JK_LAMBDA {
    Floats sum = (sums[r][0] + sums[r][1]) + (sums[r][2] + sums[r][3]);
    ForVectors(width - i, [&](int64_t j, auto lanes) JK_LAMBDA {
      sum += Load(rows[r] + i + j, lanes) * Load(x + i + j, lanes);
    });
    return Sum(sum);
  };
  return {finish(0), finish(1)};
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
    for (int token = 0; std::is_same_v<W, BFloat16> && token < args.tokens; ++token) {
      EvenThenOdd(x + token * width, width);
    }
    Matvec(device, args, [=](int token, int64_t a, int64_t b) JK_LAMBDA {
      return Dots<W>({weight + a * width, weight + b * width}, x + token * width, width);
    });
  });
}

}  // namespace jk::cpu
