#include "attention/cpu_tiles.h"

#include <cmath>

#include "cpu/transpose.h"

namespace jk::cpu {
namespace {

// Twelve accumulators, three operands and a broadcast fill AVX2's sixteen registers.
constexpr int kPatchRows = 4, kPatchVectors = 3;

template <int kRows, int kVectors>
void MultiplyPatch(Matrix c, Strided a, Matrix b, int k, bool accumulate) {
  Floats sums[kRows * kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = accumulate ? Load(c[i / kVectors] + i % kVectors * kLanes) : Floats{};
  }
  for (; k > 0; --k, a.data += a.column_stride, b.data += b.stride) {
    Floats right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = Load(b.data + v * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] += a.data[i / kVectors * a.row_stride] * right[i % kVectors];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i)
    Store(c[i / kVectors] + i % kVectors * kLanes, sums[i]);
}

using Patch = void (*)(Matrix, Strided, Matrix, int, bool);

template <int kRows>
constexpr Patch kPatchesOfHeight[] = {MultiplyPatch<kRows, 1>, MultiplyPatch<kRows, 2>,
                                      MultiplyPatch<kRows, 3>};
constexpr const Patch* kPatches[] = {kPatchesOfHeight<1>, kPatchesOfHeight<2>, kPatchesOfHeight<3>,
                                     kPatchesOfHeight<4>};

}  // namespace

void Multiply(Matrix c, Strided a, Matrix b, int m, int n, int k, bool accumulate) {
  for (int left = CeilDiv(n, kLanes), column = 0; left > 0;) {
    const int vectors = left == kPatchVectors + 1 ? 2 : Min(left, kPatchVectors);
    for (int row = 0; row < m; row += kPatchRows) {
      kPatches[Min(m - row, kPatchRows) - 1][vectors - 1](
          {c[row] + column, c.stride}, {a.data + row * a.row_stride, a.row_stride, a.column_stride},
          {b.data + column, b.stride}, k, accumulate);
    }
    left -= vectors, column += vectors * kLanes;
  }
}

void MultiplyTransposed(Matrix c, Matrix a, Matrix b, int m, int n, int k, bool accumulate) {
  for (int column = 0; column < n; column += kLanes) {
    for (int row = 0; row < m; ++row) {
      Floats sums[kLanes] = {};
      for (int i = 0; i < k; i += kLanes) {
        const Floats left = Load(a[row] + i);
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) sums[j] += left * Load(b[column + j] + i);
      }
      Store(c[row] + column, SumEach(sums) + (accumulate ? Load(c[row] + column) : Floats{}));
    }
  }
}

void TransposeTile(Matrix from, int rows, int columns, Matrix to) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      Transpose([&](int i) JK_LAMBDA { return Load(from[row + i] + column); },
                [&](int j, Floats v) JK_LAMBDA { Store(to[column + j] + row, v); });
    }
  }
}

bool AllFinite(Matrix values, int rows, int columns) {
  Floats zero = {};
  for (int row = 0; row < rows; ++row) {
    Floats own = {};
    for (int i = 0; i < columns; i += kLanes) own += Load(values[row] + i) * 0.0f;
    zero += own;
  }
  return Sum(zero) == 0;
}

void ReadRows(DType dtype, const void* array, const BlockRows& rows, int dim, Matrix to) {
  VisitFloat(dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(array);
    for (int row = 0; row < rows.count; ++row) WidenRow(data + rows.index[row] * dim, dim, to[row]);
  });
  std::fill(to[rows.count], to[CeilDiv(rows.count, kLanes) * kLanes], 0.0f);
}

void WriteRow(DType dtype, void* array, int64_t index, int dim, const float* from, float factor) {
  VisitFloat(dtype, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(array) + index * dim;
    ForVectors(dim,
               [&](int64_t i, auto n) JK_LAMBDA { Store(to + i, Load(from + i) * factor, n); });
  });
}

void Queries::Finish(int64_t index, float* values, float peak, float total,
                     float value_scale) const {
  lse[index] = total == 0 ? -Infinity() : peak + std::log(total);
  float factor = 0;
  if (total == 0) {
    std::fill_n(values, PaddedDim(value_dim), 0.0f);
  } else {
    if (sinks) total += std::exp(sinks[index % heads] - peak);
    factor = value_scale / total;
  }
  WriteRow(dtype, out, index, value_dim, values, factor);
}

BlockAttention::BlockAttention(const Queries& queries, const BlockRows& rows, Arena& arena)
    : tile(arena.Take(kBlockKeys, PaddedDim(Max(queries.head_dim, queries.value_dim)))),
      scores(arena.Take(kBlockKeys, kBlockRows)),
      queries_(queries),
      rows_(rows),
      q_(arena.Take(PaddedDim(queries.head_dim), kBlockRows)),
      out_(arena.TakeZeros(PaddedDim(queries.value_dim), kBlockRows)) {
  std::fill_n(peak_, kBlockRows, -Infinity());
  ReadRows(queries.dtype, queries.q, rows, queries.head_dim, tile);
  TransposeTile(tile, rows.count, queries.head_dim, q_);
}

void BlockAttention::Absorb(int keys) {
  const Matrix z = scores, sums = out_;  // Copies, which the stores below cannot alias.
  const int value_dim = queries_.value_dim;
  for (int row = 0; row < rows_.count; row += kLanes) {
    const Floats old_peak = Load(peak_ + row);
    Floats peak = old_peak, total = {};
    for (int key = 0; key < keys; ++key) peak = Larger(Load(z[key] + row), peak);
    const Floats base = Base(peak), decay = Exp(old_peak - base);
    for (int key = 0; key < keys; ++key) {
      const Floats weights = Exp(Load(z[key] + row) - base);
      Store(z[key] + row, weights);
      total += weights;
    }
    Store(peak_ + row, peak);
    Store(total_ + row, Load(total_ + row) * decay + total);
    for (int d = 0; d < value_dim; ++d) Store(sums[d] + row, Load(sums[d] + row) * decay);
  }
}

void BlockAttention::Finish(float value_scale) const {
  TransposeTile(out_, queries_.value_dim, rows_.count, tile);
  for (int row = 0; row < rows_.count; ++row) {
    queries_.Finish(rows_.index[row], tile[row], peak_[row], total_[row], value_scale);
  }
}

}  // namespace jk::cpu
