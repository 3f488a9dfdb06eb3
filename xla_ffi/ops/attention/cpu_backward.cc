// The backward pass, as two sets of tasks that each recompute the probabilities: one owns rows of
// q_grad, the other keys of k_grad and v_grad. No sum is shared, so the bits repeat.
#include <algorithm>
#include <cmath>
#include <optional>

#include "ops/attention/cpu_block.h"

namespace jk {
namespace cpu {
namespace {

// A key task's keys, which share the cost of reading each block of rows.
constexpr int kTaskKeys = 2 * kBlockKeys;

// A block of rows, and the gradient of its scores against one tile of keys.
class BlockGradient {
 public:
  BlockGradient(const AttentionBackwardArgs& args, const DenseBlock& block, Arena arena)
      : q(arena.Take(kBlockRows, PaddedDim(args.head_dim))),
        out_grad(arena.Take(kBlockRows, PaddedDim(args.value_dim))),
        weights(arena.Take(kBlockKeys, kBlockRows)),
        score_grads(arena.Take(kBlockKeys, kBlockRows)),
        args_(args),
        block_(block),
        q_columns_(arena.Take(q.stride, kBlockRows)),
        out_grad_columns_(arena.Take(out_grad.stride, kBlockRows)) {
    const BlockRows& rows = block.rows;
    const Matrix out{out_grad_columns_.data, out_grad.stride};  // until the columns are written
    ReadRows(args.dtype, args.q, rows, args.head_dim, q);
    ReadRows(args.dtype, args.out_grad, rows, args.value_dim, out_grad);
    ReadRows(args.dtype, args.out, rows, args.value_dim, out);
    for (int row = 0; row < rows.count; ++row) PrepareRow(row, out[row]);
    TransposeTile(q, rows.count, args.head_dim, q_columns_);
    TransposeTile(out_grad, rows.count, args.value_dim, out_grad_columns_);
  }

  // For the tile that the block has selected.
  void Compute(int keys, Matrix k, Matrix v) const {
    const int rows = block_.rows.count;
    const Matrix p = weights, dz = score_grads;  // Copies, which the stores below cannot alias.
    Multiply(p, AsIs(k), q_columns_, keys, rows, args_.head_dim, false);
    Multiply(dz, AsIs(v), out_grad_columns_, keys, rows, args_.value_dim, false);
    block_.Adjust(keys, p);
    const float inverse_cap = args_.softcap > 0 ? 1 / args_.softcap : 0;
    for (int row = 0; row < rows; row += kLanes) {
      const Floats lse = Load(lse_ + row), mean = Load(mean_ + row);
      for (int key = 0; key < keys; ++key) {
        const Floats z = Load(p[key] + row), weight = Exp(z - lse), tanh = z * inverse_cap;
        const Floats grad = weight * (Load(dz[key] + row) - mean) * (1.0f - tanh * tanh);
        Store(p[key] + row, z == -Infinity() ? 0.0f : weight);
        Store(dz[key] + row, z == -Infinity() ? 0.0f : grad);
      }
    }
  }

  const Matrix q, out_grad;           // [row][d]; out_grad is G of attention.h
  const Matrix weights, score_grads;  // [key][row]

 private:
  void PrepareRow(int row, const float* out) {
    const int64_t index = block_.rows.index[row];
    const float lse = lse_[row] = args_.lse[index];
    if (lse == -Infinity()) {
      std::fill(q[row], q[row + 1], 0.0f);
      std::fill(out_grad[row], out_grad[row + 1], 0.0f);
      return;
    }
    const float share =
        args_.sinks ? 1 / (1 + std::exp(args_.sinks[index % args_.heads] - lse)) : 1;
    Floats sum = {};
    for (int d = 0; d < args_.value_dim; d += kLanes) {
      const Floats grad = Load(out_grad[row] + d) * share;
      Store(out_grad[row] + d, grad);
      sum += grad * Load(out + d);
    }
    mean_[row] = Sum(sum) - (args_.lse_grad ? args_.lse_grad[index] : 0);
  }

  const AttentionBackwardArgs& args_;
  const DenseBlock& block_;
  const Matrix q_columns_, out_grad_columns_;  // [d][row]
  float lse_[kBlockRows] = {}, mean_[kBlockRows] = {};
};

void QueryGradient(const AttentionBackwardArgs& args, const KeyHead& head, int first_row,
                   Arena arena) {
  const Matrix k = arena.Take(kBlockKeys, PaddedDim(args.head_dim));
  const Matrix v = arena.Take(kBlockKeys, PaddedDim(args.value_dim));
  const Matrix q_grad = arena.TakeZeros(kBlockRows, k.stride);
  DenseBlock block(head, first_row, args.queries * args.group);
  const BlockGradient gradient(args, block, arena);
  const int rows = block.rows.count;
  const Positions all = block.Keys();
  for (int key = all.begin; key < all.end; key += kBlockKeys) {
    const Positions keys = block.Select({key, Min(key + kBlockKeys, all.end)});
    if (keys.empty()) continue;
    head.Read(args.k, args.head_dim, keys, k);
    head.Read(args.v, args.value_dim, keys, v);
    gradient.Compute(keys.size(), k, v);
    Multiply(q_grad, Transposed(gradient.score_grads), k, rows, args.head_dim, keys.size(), true);
  }
  for (int row = 0; row < rows; ++row) {
    const int64_t index = block.rows.index[row];
    // Zeros, even beside a key of NaN that other rows see.
    if (args.lse[index] == -Infinity()) std::fill(q_grad[row], q_grad[row + 1], 0.0f);
    WriteRow(args.dtype, args.q_grad, index, args.head_dim, q_grad[row], args.scale);
  }
}

void KeyGradient(const AttentionBackwardArgs& args, const KeyHead& head, int first_key,
                 Arena arena) {
  const Positions own{first_key, Min(first_key + kTaskKeys, args.keys)};
  const Matrix k = arena.Take(kTaskKeys, PaddedDim(args.head_dim));
  const Matrix v = arena.Take(kTaskKeys, PaddedDim(args.value_dim));
  const Matrix k_grad = arena.TakeZeros(kTaskKeys, k.stride);
  const Matrix v_grad = arena.TakeZeros(kTaskKeys, v.stride);
  head.Read(args.k, args.head_dim, own, k);
  head.Read(args.v, args.value_dim, own, v);

  const Positions queries = QueriesThatSee(args, head.batch, own);
  const int64_t end_row = int64_t{queries.end} * args.group;
  for (int64_t row = int64_t{queries.begin} * args.group; row < end_row; row += kBlockRows) {
    DenseBlock block(head, row, end_row);
    std::optional<BlockGradient> gradient;  // The rows are read only if they see a key.
    for (int key = own.begin; key < own.end; key += kBlockKeys) {
      const Positions keys = block.Select({key, Min(key + kBlockKeys, own.end)});
      if (keys.empty()) continue;
      if (!gradient) gradient.emplace(args, block, arena);
      const int at = keys.begin - own.begin, rows = block.rows.count;
      gradient->Compute(keys.size(), k.From(at), v.From(at));
      Multiply(v_grad.From(at), AsIs(gradient->weights), gradient->out_grad, keys.size(),
               args.value_dim, rows, true);
      Multiply(k_grad.From(at), AsIs(gradient->score_grads), gradient->q, keys.size(),
               args.head_dim, rows, true);
    }
  }

  for (int i = 0; i < own.size(); ++i) {
    const int64_t index = head.Index(own.begin + i);
    WriteRow(args.dtype, args.k_grad, index, args.head_dim, k_grad[i], args.scale);
    WriteRow(args.dtype, args.v_grad, index, args.value_dim, v_grad[i], 1);
  }
}

}  // namespace
}  // namespace cpu

void AttentionBackward(const Device& device, const AttentionBackwardArgs& args) {
  using namespace cpu;
  const Arenas arenas(args.scratch, args.scratch_bytes, Max(args.head_dim, args.value_dim));
  const int64_t key_tasks = CeilDiv(args.keys, kTaskKeys);
  const int64_t per_head = key_tasks + CeilDiv(args.queries * args.group, kBlockRows);
  const int64_t cost = int64_t{args.batches} * args.queries * args.heads * Min(args.keys, 1 << 16);
  // Under a causal mask the first keys and the last rows have the most work, and so go first.
  arenas.Run(device, per_head * args.batches * args.kv_heads, cost * 32,
             [&](int64_t task, Arena arena) {
               const int number = task / per_head, own = task % per_head;
               const KeyHead head{args, number / args.kv_heads, number % args.kv_heads};
               if (own < key_tasks) return KeyGradient(args, head, own * kTaskKeys, arena);
               QueryGradient(args, head, (per_head - 1 - own) * kBlockRows, arena);
             });
}

}  // namespace jk
