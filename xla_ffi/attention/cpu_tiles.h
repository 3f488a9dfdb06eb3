// The float32 tiles that the CPU attention kernels, forward and backward, are made of.
#pragma once

#include <algorithm>
#include <atomic>

#include "attention/cpu_scratch.h"
#include "cpu/math.h"
#include "cpu/threads.h"

namespace jk::cpu {

inline int PaddedDim(int head_dim) { return CeilDiv(head_dim, kDimStep) * kDimStep; }

struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix From(int64_t row) const { return {(*this)[row], stride}; }
};

// A left operand, whose elements are broadcast one by one and so may lie in any order.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;
};

inline Strided AsIs(Matrix m) { return {m.data, m.stride, 1}; }
inline Strided Transposed(Matrix m) { return {m.data, 1, m.stride}; }

// c[m, n] = a[m, k] · b[k, n], added to c if `accumulate`. n is rounded up to whole vectors.
void Multiply(Matrix c, Strided a, Matrix b, int m, int n, int k, bool accumulate);

// c[m, n] = a[m, k] · b[n, k]ᵀ, likewise. n and k are rounded up to whole vectors.
void MultiplyTransposed(Matrix c, Matrix a, Matrix b, int m, int n, int k, bool accumulate);

// to[column][row] = from[row][column]. Both counts are rounded up to whole vectors.
void TransposeTile(Matrix from, int rows, int columns, Matrix to);

bool AllFinite(Matrix values, int rows, int columns);

// Hands out one thread's scratch, in pieces that start on cache lines.
class Arena {
 public:
  explicit Arena(float* memory) : next_(memory + (-reinterpret_cast<uintptr_t>(memory) / 4 & 15)) {}
  Matrix Take(int rows, int columns) {
    return {std::exchange(next_, next_ + int64_t{rows} * columns), columns};
  }
  Matrix TakeZeros(int rows, int columns) {
    std::fill_n(next_, int64_t{rows} * columns, 0.0f);
    return Take(rows, columns);
  }

 private:
  float* next_;
};

// A call's scratch, as an arena for each thread.
class Arenas {
 public:
  Arenas(void* memory, int64_t bytes, int head_dim)
      : memory_(static_cast<float*>(memory)),
        floats_each_(int64_t{kArenaHeads} * PaddedDim(head_dim) + kArenaScores),
        count_(bytes / sizeof(float) / floats_each_) {
    Require(count_ > 0, "scratch is too small");
  }

  // Calls body(task, arena) for every task, in order of starting. `cost` is that of all of them.
  template <typename Body>
  void Run(const Device& device, int64_t tasks, int64_t cost, Body body) const {
    const int64_t most = Min<int64_t>(ThreadCount(device), count_);
    const int64_t workers = Min(Min(most, tasks), Max<int64_t>(cost / kChunkCost, 1));
    std::atomic<int64_t> next{0};
    ParallelFor(device, workers, kChunkCost, [&](int64_t worker, int64_t) {
      for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
        body(task, Arena(memory_ + worker * floats_each_));
      }
    });
  }

 private:
  float* memory_;
  int64_t floats_each_, count_;
};

// Writes whole vectors, padded with zeros.
template <typename T>
JK_INLINE void WidenRow(const T* from, int count, float* to) {
  ForVectors(count, [&](int64_t i, auto n) JK_LAMBDA { Store(to + i, Load(from + i, n)); });
}

template <typename T>
JK_INLINE void PrefetchRow(const T* row, int count) {
  for (int d = 0; d < count; d += 64 / sizeof(T)) __builtin_prefetch(row + d, 0, 2);
}

// Rows that are computed together: where each is in q, out and lse.
struct BlockRows {
  int count;
  int64_t index[kBlockRows];
};

// Those rows of a [rows, dim] array, with zeros up to whole vectors along both axes.
void ReadRows(DType dtype, const void* array, const BlockRows& rows, int dim, Matrix to);
void WriteRow(DType dtype, void* array, int64_t index, int dim, const float* from, float factor);

JK_INLINE Floats Capped(Floats z, float cap) { return cap > 0 ? cap * Tanh(z * (1 / cap)) : z; }

// What is subtracted from scores. A row that has seen nothing must not give -inf - -inf.
JK_INLINE Floats Base(Floats peak) { return peak == -Infinity() ? 0.0f : peak; }

// A call's queries and results, wherever its keys are.
struct Queries {
  DType dtype;
  const void* q;  // [tokens, heads, head_dim]
  void* out;      // [tokens, heads, value_dim]
  float* lse;
  int heads, head_dim, value_dim;
  AnyFloats sinks;

  // Writes a row of out and its lse. `values` and `total` are sums weighted by exp(score - peak).
  void Finish(int64_t index, float* values, float peak, float total, float value_scale) const;
};

// The online softmax of a block whose rows are in the lanes. For each tile, put its keys in `tile`,
// Score, adjust the scores, Absorb, and add the values.
class BlockAttention {
 public:
  BlockAttention(const Queries& queries, const BlockRows& rows, Arena& arena);

  void Score(int keys) const {
    Multiply(scores, AsIs(tile), q_, keys, rows_.count, queries_.head_dim, false);
  }

  // Turns the scores into weights, and brings the sums to the new peaks.
  void Absorb(int keys);

  // `values` is [d][key].
  void AddValues(Strided values, int keys) const {
    Multiply(out_, values, scores, queries_.value_dim, rows_.count, keys, true);
  }

  // The same, for a tile in which a weight of 0 must not meet a NaN. visible(row, key) is whether
  // the vector of rows from `row` sees the key.
  template <typename Visible>
  void AddVisibleValues(Strided values, int keys, Visible visible) const {
    for (int key = 0; key < keys; ++key) {
      for (int row = 0; row < rows_.count; row += kLanes) {
        const Ints seen = visible(row, key);
        for (int d = 0; d < queries_.value_dim; ++d) {
          const float value = values.data[d * values.row_stride + key * values.column_stride];
          const Floats sum = Load(out_[d] + row);
          Store(out_[d] + row, seen ? sum + value * Load(scores[key] + row) : sum);
        }
      }
    }
  }

  // Makes every result NaN.
  void Spoil() { std::fill_n(total_, kBlockRows, NaN()); }
  void Finish(float value_scale = 1) const;

  const Matrix tile;    // room for kBlockKeys keys or values
  const Matrix scores;  // [key][row]

 private:
  const Queries queries_;
  const BlockRows rows_;
  const Matrix q_, out_;  // [d][row]
  float peak_[kBlockRows], total_[kBlockRows] = {};
};

}  // namespace jk::cpu
