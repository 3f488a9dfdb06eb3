// Products and sums in float32: of dense weights, or of quantised ones decoded a piece at a time.
#include "cpu/transpose.h"
#include "cpu/two.h"
#include "ops/dequantize/cpu.h"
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
      PrefetchLinesAhead<kStep>(w);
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

// A product policy says what a lane of the tiled product holds: one Value or two.
struct WidenedProduct {
  using Value = float;

  template <typename W, typename Count>
  static JK_INLINE Floats Read(const W* from, Count count) {
    return Load(from, count);
  }
  static void Convert(AnyFloats x, int64_t offset, int count, float* to) {
    ToFloats(x, offset, count, to);
  }
  static JK_INLINE Floats Add(Floats sums, Floats w, float x) { return sums + w * x; }
};

#if defined(__AVX512F__)
// For bfloat16 factors. AMD's cores run this instruction as often as a float32 multiply-add, which
// does half the work; on Intel's it is slower than widening. As assembly it needs no compiler flag.
struct PairProduct {
  using Value = BFloat16;

  static bool IsFaster() { return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16"); }

  static JK_INLINE Floats Read(const BFloat16* from, Whole) { return detail::Read<Floats>(from); }
  static JK_INLINE Floats Read(const BFloat16* from, int count) {
    return Floats(_mm512_maskz_loadu_epi16((1u << count) - 1, from));
  }
  static void Convert(AnyFloats x, int64_t offset, int count, float* to) {
    std::memcpy(to, static_cast<const BFloat16*>(x.data) + offset, count * sizeof(BFloat16));
  }
  static JK_INLINE Floats Add(Floats sums, Floats w, float x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(w), "v"(_mm512_set1_ps(x)));
    return sums;
  }
};
#endif

// Weights to fetch during the products with a panel. Asked for all at once, they would stall the
// core, and then leave the memory idle while it multiplies.
struct Upcoming {
  const char *next = nullptr, *end = nullptr;
  int share = 0;  // the bytes that go with one token's run

  JK_INLINE void Fetch(int tokens) {
    for (const char* stop = Min(next + tokens * share, end); next < stop; next += 64) {
      PrefetchAhead(next, 0);
    }
  }
};

template <typename Product>
struct Panel {
  static constexpr int kDepth = sizeof(float) / sizeof(typename Product::Value);  // of a lane
  // The sums of kTokens tokens take three quarters of the vector registers.
  static constexpr int kTokens = kLanes == 16 ? 12 : 6, kColumns = kDepth * 4096 / kPanelRows;
  struct Input {
    float words[kRun / kDepth];
  };
  PanelColumn words[kColumns / kDepth];
  mutable Upcoming upcoming;
};

template <typename Product>
void Convert(AnyFloats x, int64_t offset, int columns, typename Panel<Product>::Input& input) {
  if (columns < kRun) input = {};
  Product::Convert(x, offset, columns, input.words);
}

template <typename Product, typename W>
void Pack(const LinearArgs& args, int64_t row, int64_t column, int columns, Panel<Product>& panel) {
  constexpr int kDepth = Panel<Product>::kDepth, kVector = kDepth * kLanes;
  constexpr int kColumnBytes = kPanelRows * sizeof(W);
  const char* next = static_cast<const char*>(args.dense.data) +
                     ((row / kPanelRows + 1) * args.width + column) * kColumnBytes;
  const int share = CeilDiv(kRun * kColumnBytes, Min<int64_t>(args.tokens, kFewTokens));
  panel.upcoming = {next, next + columns * kColumnBytes, share};
  for (int v = 0; v < kPanelVectors; ++v) {
    const W* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const int64_t source = Min(row + v * kLanes + i, args.rows - 1);
      rows[i] = static_cast<const W*>(args.dense.data) + source * args.width + column;
    }
    const auto move = [&](int k, auto count) JK_LAMBDA {
      Transpose([&](int i) JK_LAMBDA { return Product::Read(rows[i] + k, count); },
                [&](int j, Floats words) JK_LAMBDA { panel.words[k / kDepth + j][v] = words; });
    };
    int k = 0;
    if constexpr (kDepth == 1 && std::is_same_v<W, BFloat16>) {  // Pairs take half the shuffles.
      for (; k + 2 * kLanes <= columns; k += 2 * kLanes) {
        Transpose([&](int i) JK_LAMBDA { return detail::Read<Floats>(rows[i] + k); },
                  [&](int j, Floats pairs) JK_LAMBDA {
                    panel.words[k + 2 * j][v] = Floats(Uints(pairs) << 16);
                    panel.words[k + 2 * j + 1][v] = Floats(Uints(pairs) & 0xffff0000);
                  });
      }
    }
    for (; k + kVector <= columns; k += kVector) move(k, Whole{});
    if (k < columns) move(k, columns - k);
  }
  const int padding = (-columns & (kRun - 1)) / kDepth;
  std::memset(panel.words + CeilDiv(columns, kDepth), 0, padding * sizeof(PanelColumn));
}

// A weight of [width, rows] already has a row to a lane.
template <typename W>
void PackTransposed(const LinearArgs& args, int64_t row, int64_t column, int columns,
                    Panel<WidenedProduct>& panel) {
  const int rows = Min<int64_t>(kPanelRows, args.rows - row);
  if (rows < kPanelRows || columns % kRun) panel = {};
  const W* from = static_cast<const W*>(args.dense.data) + column * args.rows + row;
  for (int k = 0; k < columns; ++k, from += args.rows) {
    PrefetchAhead(from, 64);
    ForVectors(rows, [&](int64_t i, auto lanes)
                         JK_LAMBDA { panel.words[k][i / kLanes] = Load(from + i, lanes); });
  }
}

// For a few tokens, adds up the lines of such a weight, each times its x.
template <typename W>
void TransposedMatvec(const Device& device, const LinearArgs& args) {
  constexpr int kLines = 8, kMostRows = 2048, kUnit = 64;
  ParallelFor(
      device, CeilDiv(args.rows, kUnit), kUnit * args.width / 8, [&](int64_t begin, int64_t end) {
        const int64_t stop = Min(end * kUnit, args.rows);
        for (int64_t row = begin * kUnit; row < stop; row += kMostRows) {
          const int rows = Min<int64_t>(kMostRows, stop - row);
          alignas(64) float sums[kMaxMatvecTokens][kMostRows] = {};
          for (int64_t column = 0; column < args.width; column += kLines) {
            const int lines = Min<int64_t>(kLines, args.width - column);
            const W* from = static_cast<const W*>(args.dense.data) + column * args.rows + row;
            for (int token = 0; token < args.tokens; ++token) {
              float x[kLines];
              ToFloats(args.x, args.order.Input(token) * args.width + column, lines, x);
              const auto add = [&](int count) JK_LAMBDA {
                ForVectors(rows, [&](int64_t i, auto lanes) JK_LAMBDA {
                  Floats sum = Load(sums[token] + i);
#pragma GCC unroll 8
                  for (int k = 0; k < count; ++k)
                    sum += Load(from + k * args.rows + i, lanes) * x[k];
                  Store(sums[token] + i, sum);
                });
              };
              lines == kLines ? add(kLines) : add(lines);
            }
          }
          for (int token = 0; token < args.tokens; ++token) {
            StoreSums(args, token, row, sums[token], rows);
          }
        }
      });
}

void PackDecoded(const LinearArgs& args, int64_t row, int64_t column, int columns,
                 Panel<WidenedProduct>& panel) {
  const QuantizedMatrix& matrix = args.quantized;
  const RunDecoder decode = DecoderOf(matrix.qtype);
  alignas(64) float rows[kLanes][Panel<WidenedProduct>::kColumns];
  for (int v = 0; v < kPanelVectors; ++v) {
    for (int i = 0; i < kLanes; ++i) {
      const int64_t source = Min(row + v * kLanes + i, args.rows - 1);
      decode(matrix, source * matrix.runs + column / kRun, columns / kRun, rows[i]);
    }
    for (int k = 0; k < columns; k += kLanes) {
      Transpose([&](int i) JK_LAMBDA { return Load(rows[i] + k); },
                [&](int j, Floats words) JK_LAMBDA { panel.words[k + j][v] = words; });
    }
  }
}

// A panel's rows are all or part of one run of each of the weight's lines.
void PackDecodedTransposed(const LinearArgs& args, int64_t row, int64_t column, int columns,
                           Panel<WidenedProduct>& panel) {
  static_assert(kRun % kPanelRows == 0);
  const QuantizedMatrix& matrix = args.quantized;
  const RunDecoder decode = DecoderOf(matrix.qtype);
  if (columns % kRun) panel = {};
  alignas(64) float values[kRun];
  for (int k = 0; k < columns; ++k) {
    decode(matrix, (column + k) * matrix.runs + row / kRun, 1, values);
    std::memcpy(&panel.words[k], values + row % kRun, sizeof(PanelColumn));
  }
}

template <typename Product, int kTokens, typename P = Panel<Product>>
void Multiply(const P& panel, const typename P::Input* x, int columns, PanelColumn* totals) {
  constexpr int kWords = kRun / P::kDepth;
  Floats sums[kTokens][kPanelVectors] = {};
  for (int first = 0; first * P::kDepth < columns; first += kWords, x += kTokens) {
    panel.upcoming.Fetch(kTokens);
#pragma GCC unroll 4
    for (int k = 0; k < kWords; ++k) {
#pragma GCC unroll 12
      for (int t = 0; t < kTokens; ++t) {
        for (int v = 0; v < kPanelVectors; ++v) {
          sums[t][v] = Product::Add(sums[t][v], panel.words[first + k][v], x[t].words[k]);
        }
      }
    }
  }
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
    for (int v = 0; v < kPanelVectors; ++v) totals[t][v] += sums[t][v];
  }
}

// A few tokens take the tile that pads them least. Its height changes no sum.
template <typename Product, typename Pack>
void Tiled(const Device& device, const LinearArgs& args, Pack pack) {
  constexpr int kTall = Panel<Product>::kTokens;
  TiledKernel<Panel<Product>> kernel{Convert<Product>, pack, Multiply<Product, kTall>};
  const auto consider = [&](int height, auto multiply) {
    const auto padded = [&](int tile) { return CeilDiv(args.tokens, tile) * tile; };
    if (padded(height) * 10 <= padded(kernel.tokens) * 9) {
      kernel.multiply = multiply, kernel.tokens = height;
    }
  };
  if constexpr (kTall > 8) consider(8, Multiply<Product, 8>);
  consider(4, Multiply<Product, 4>);
  Matmul(device, args, kernel);
}

}  // namespace

void DenseLinear(const Device& device, const LinearArgs& args) {
  VisitFloat(args.dense.dtype, [&](auto type) {
    using W = decltype(type);
    if (args.transposed) {
      if (SuitsMatvec(args)) return TransposedMatvec<W>(device, args);
      return Tiled<WidenedProduct>(device, args, PackTransposed<W>);
    }
    if (!SuitsMatvec(args)) {
#if defined(__AVX512F__)
      const bool narrow = std::is_same_v<W, BFloat16> && args.x.dtype == DType::kBFloat16;
      if (narrow && PairProduct::IsFaster())
        return Tiled<PairProduct>(device, args, Pack<PairProduct, BFloat16>);
#endif
      return Tiled<WidenedProduct>(device, args, Pack<WidenedProduct, W>);
    }
    const int64_t width = args.width;
    const W* weight = static_cast<const W*>(args.dense.data);
    float* x = args.Scratch<float>(args.tokens * width);
    for (int token = 0; token < args.tokens; ++token) {
      ToFloats(args.x, args.order.Input(token) * width, width, x + token * width);
      if (std::is_same_v<W, BFloat16>) EvenThenOdd(x + token * width, width);
    }
    Matvec(device, args, [=](int token, int64_t a, int64_t b) JK_LAMBDA {
      return Dots<W>({weight + a * width, weight + b * width}, x + token * width, width);
    });
  });
}

void DecodedLinear(const Device& device, const LinearArgs& args) {
  if (!SuitsMatvec(args, 1) || args.transposed) {
    return Tiled<WidenedProduct>(device, args,
                                 args.transposed ? PackDecodedTransposed : PackDecoded);
  }
  const QuantizedMatrix& matrix = args.quantized;
  const RunDecoder decode = DecoderOf(matrix.qtype);
  float* x = args.Scratch<float>(args.width);
  ToFloats(args.x, args.order.Input(0) * args.width, args.width, x);
  Matvec(device, args, [&](int, int64_t a, int64_t b) {
    alignas(64) float rows[2][kDecodedRuns * kRun];
    std::pair<float, float> sums;
    for (int64_t run = 0; run < matrix.runs; run += kDecodedRuns) {
      const int runs = Min<int64_t>(kDecodedRuns, matrix.runs - run);
      decode(matrix, a * matrix.runs + run, runs, rows[0]);
      decode(matrix, b * matrix.runs + run, runs, rows[1]);
      const auto [first, second] = Dots<float>({rows[0], rows[1]}, x + run * kRun, runs * kRun);
      sums.first += first, sums.second += second;
    }
    return sums;
  });
}

}  // namespace jk::cpu
