// What the CPU kernels of `linear` share: their two outer loops, and the store of a result.
#pragma once

#include <tuple>

#include "cpu/math.h"
#include "cpu/prefetch.h"
#include "cpu/threads.h"
#include "ops/linear/linear.h"

namespace jk::cpu {

void DenseLinear(const Device& device, const LinearArgs& args);
void DecodedLinear(const Device& device, const LinearArgs& args);  // quantised, in float32
void QuantizedMatvec(const Device& device, const LinearArgs& args);
void QuantizedMatmul(const Device& device, const LinearArgs& args);

// Up to this many tokens, rearranging the weights for a tiled product costs more than it saves.
inline constexpr int kMaxMatvecTokens = 3;

// The tiled product has one order for any number of tokens, so it is the exact one.
inline bool SuitsMatvec(const LinearArgs& args, int most = kMaxMatvecTokens) {
  return !args.exact && args.tokens <= most;
}

// Adds the bias to `count` sums, and stores them from y[token, row] on.
void StoreSums(const LinearArgs& args, int64_t token, int64_t row, const float* sums, int count);

// dots(token, a, b) gives y[token, a] and y[token, b]. Each thread reads its rows once, as two
// distant ranges, from which a core draws about a third more bandwidth than from one.
template <typename Dots>
JK_INLINE void Matvec(const Device& device, const LinearArgs& args, const Dots& dots) {
  constexpr int kRows = 16;
  const int64_t cost = kRows * args.width * args.tokens;
  ParallelFor(device, CeilDiv(args.rows, kRows), cost, [&](int64_t begin, int64_t end) {
    const int64_t start = begin * kRows, stop = Min(end * kRows, args.rows);
    const int64_t half = CeilDiv(stop - start, 2);
    for (int64_t first = start; first < start + half; first += kRows) {
      const int count = Min<int64_t>(kRows, start + half - first);
      float sums[2][kMaxMatvecTokens][kRows];
      for (int i = 0; i < count; ++i) {
        for (int token = 0; token < args.tokens; ++token) {
          std::tie(sums[0][token][i], sums[1][token][i]) =
              dots(token, first + i, Min(first + half + i, stop - 1));
        }
      }
      for (int token = 0; token < args.tokens; ++token) {
        StoreSums(args, token, first, sums[0][token], count);
        StoreSums(args, token, first + half, sums[1][token],
                  Min<int64_t>(count, stop - first - half));
      }
    }
  });
}

// A panel is kPanelRows rows of the weight, transposed so that each row has a lane.
inline constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
// The most tokens that meet one packing of a panel, and the fewest that pay for another.
inline constexpr int kBatchTokens = 288, kFewTokens = 64;
struct PanelColumn {
  Floats vectors[kPanelVectors];
  JK_INLINE Floats& operator[](int v) { return vectors[v]; }
  JK_INLINE Floats operator[](int v) const { return vectors[v]; }
};

// The tiled product. A Panel holds up to kColumns columns, few enough to stay in the L1 cache, and
// meets up to kTokens tokens at a time, each as one Input for every 32 columns.
template <typename Panel>
struct TiledKernel {
  using Input = typename Panel::Input;
  void (*convert)(AnyFloats x, int64_t offset, int columns, Input& input);
  // Past the last row, it repeats that row.
  void (*pack)(const LinearArgs& args, int64_t row, int64_t column, int columns, Panel& panel);
  void (*multiply)(const Panel& panel, const Input* inputs, int columns, PanelColumn* sums);
  int tokens = Panel::kTokens;  // that `multiply` takes
};

template <typename Panel>
void Matmul(const Device& device, const LinearArgs& args, const TiledKernel<Panel>& kernel) {
  static_assert(Panel::kTokens <= kCpuTileTokens);
  const int height = kernel.tokens;
  const int64_t tiles = CeilDiv(args.tokens, height), runs = CeilDiv(args.width, kRun);
  // [tiles, runs, height], so that the inner loop reads in order.
  auto* x = args.Scratch<typename Panel::Input>(tiles * runs * height);
  ParallelFor(device, tiles, height * args.width, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin * height; token < end * height; ++token) {
      const int64_t offset = args.order.Input(Min(token, args.tokens - 1)) * args.width;
      for (int64_t run = 0; run < runs; ++run) {
        kernel.convert(args.x, offset + run * kRun, Min<int64_t>(kRun, args.width - run * kRun),
                       x[(token / height * runs + run) * height + token % height]);
      }
    }
  });

  // With few panels, smaller batches give every thread several tasks, so that they end together.
  const int64_t panels = CeilDiv(args.rows, kPanelRows);
  const int64_t wanted =
      Min<int64_t>(CeilDiv(4 * ThreadCount(device), panels), args.tokens / kFewTokens);
  const int64_t batches = Max(CeilDiv(tiles, kBatchTokens / height), wanted);
  const int64_t cost = kPanelRows * args.width * CeilDiv(args.tokens, batches) / 8;
  ParallelFor(device, batches * panels, cost, [&](int64_t begin, int64_t end) {
    Panel panel;
    PanelColumn sums[kBatchTokens];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task % panels * kPanelRows, batch = task / panels;
      const int64_t first = tiles * batch / batches, count = tiles * (batch + 1) / batches - first;
      std::memset(sums, 0, count * height * sizeof(PanelColumn));
      for (int64_t column = 0; column < args.width; column += Panel::kColumns) {
        const int columns = Min<int64_t>(Panel::kColumns, args.width - column);
        kernel.pack(args, row, column, columns, panel);
        for (int tile = 0; tile < count; ++tile) {
          const auto* inputs = x + ((first + tile) * runs + column / kRun) * height;
          kernel.multiply(panel, inputs, columns, sums + tile * height);
        }
      }
      for (int i = 0; i < Min(count * height, args.tokens - first * height); ++i) {
        StoreSums(args, first * height + i, row, reinterpret_cast<const float*>(sums + i),
                  Min<int64_t>(kPanelRows, args.rows - row));
      }
    }
  });
}

}  // namespace jk::cpu
