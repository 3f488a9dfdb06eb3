// The float32 tiles that the CPU attention kernels, forward and backward, are made of.
#pragma once

#include <atomic>

#include "attention/args.h"
#include "cpu/math.h"
#include "cpu/threads.h"

namespace jk::cpu {

// A tile of scores is [key][row]. With rows in the lanes, the softmax needs no reductions.
inline constexpr int kBlockRows = 48, kBlockKeys = 64;

// The length of a head in scratch: whole vectors on every instruction set.
inline int PaddedDim(int head_dim) { return CeilDiv(head_dim, 16) * 16; }

struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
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

// Hands out one thread's scratch, in pieces that start on cache lines.
class Arena {
 public:
  explicit Arena(float* memory) : next_(memory + (-reinterpret_cast<uintptr_t>(memory) / 4 & 15)) {}
  Matrix Take(int rows, int columns) {
    return {std::exchange(next_, next_ + int64_t{rows} * columns), columns};
  }

 private:
  float* next_;
};

// Enough for any of the kernels: twelve tiles of heads, and four of scores.
inline void RequireArenas(const AttentionArgs& args) {
  const int64_t floats =
      kBlockKeys * (int64_t{12} * PaddedDim(args.cache.head_dim) + 4 * kBlockRows);
  Require(args.scratch_floats >= floats, "scratch is too small");
}

// Calls body(task, arena) for every task, in order of starting. `cost` is that of all of them.
template <typename Body>
void RunTasks(const Device& device, const AttentionArgs& args, int64_t tasks, int64_t cost,
              Body body) {
  const int64_t most = Min<int64_t>(ThreadCount(device), args.scratch_rows);
  const int64_t workers = Min(Min(most, tasks), Max<int64_t>(cost / kChunkCost, 1));
  std::atomic<int64_t> next{0};
  ParallelFor(device, workers, kChunkCost, [&](int64_t worker, int64_t) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      body(task, Arena(args.scratch + worker * args.scratch_floats));
    }
  });
}

// One row of a block: its place in q, out and lse, and in its sequence.
struct QueryRow {
  int token, head, position;
  int64_t index;

  QueryRow(const AttentionArgs& args, const QueryBlock& block, int row) {
    const int query = (block.first_row + row) / args.group;
    token = block.first_token + query, position = block.first_position + query;
    head = block.kv_head * args.group + (block.first_row + row) % args.group;
    index = int64_t{token} * args.heads + head;
  }
};

// Row `index` of an array like q, times `factor`. Reading pads it with zeros to whole vectors.
void ReadRow(const AttentionArgs& args, const void* array, int64_t index, float* to);
void WriteRow(const AttentionArgs& args, void* array, int64_t index, const float* from,
              float factor);

// A block's rows of an array like q, as to[d][row], with zeros for missing rows.
void ReadTransposed(const AttentionArgs& args, const QueryBlock& block, const void* array,
                    float* spare_row, Matrix to);

// Stored keys or values as to[key][d], without their scales. A bad page gives `missing`.
void ReadKeys(const AttentionArgs& args, const PagedArray& array, const QueryBlock& block,
              int first_key, int keys, float missing, Matrix to);

// The values of a split cache as they lie, to[d][key], with zeros up to a whole vector of keys.
void ReadValueColumns(const AttentionArgs& args, const QueryBlock& block, int first_key, int keys,
                      Matrix to);

// What is subtracted from scores. A row that has seen nothing must not give -inf - -inf.
JK_INLINE Floats Base(Floats peak) { return peak == -Infinity() ? 0.0f : peak; }

// Writes a row of out and its lse. `values` and `total` are sums weighted by exp(score - peak).
void FinishRow(const AttentionArgs& args, int64_t index, float* values, float peak, float total);

// The online softmax of a block whose rows are in the lanes.
class BlockAttention {
 public:
  BlockAttention(const AttentionArgs& args, const QueryBlock& block, Arena& arena);

  // Turns the scores into weights, and brings the sums to the new peaks.
  void Absorb(int keys);
  void Finish();

  const Matrix q, out;  // [d][row]
  const Matrix tile;    // room for kBlockKeys keys or values
  const Matrix scores;  // [key][row]

 private:
  const AttentionArgs& args_;
  const QueryBlock& block_;
  float peak_[kBlockRows], total_[kBlockRows];
};

// What differs between the rows of a block, a row to a lane.
class RowTerms {
 public:
  RowTerms(const AttentionArgs& args, const QueryBlock& block);

  bool NeedsMask(int first_key, int keys) const {
    return args_.segments || block_.NeedsMask(first_key, keys);
  }

  // False only if no row sees any of the keys. That skips the other segments of a packed batch.
  bool SeesAny(int first_key, int keys) const;

  // Whether the vector of rows from `row` sees `key`.
  JK_INLINE Ints Visible(int row, int key) const {
    const Ints visible = (At(begin_, row) <= key) & (key < At(end_, row));
    if (!args_.segments) return visible;
    return visible & (At(segment_, row) == args_.segments[block_.first_token + key]);
  }

  // Turns the products scores[key][row] into scaled, capped and biased scores, or -inf.
  void Adjust(int first_key, int keys, Matrix scores) const;

 private:
  using PerRow = int32_t[kBlockRows];
  JK_INLINE static Ints At(const PerRow& values, int row) {
    return detail::Read<Ints>(values + row);
  }

  const AttentionArgs& args_;
  const QueryBlock& block_;
  PerRow begin_, end_, position_, segment_;
  float slope_[kBlockRows];
};

}  // namespace jk::cpu
