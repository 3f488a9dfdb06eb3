// The backward pass, as two sets of tasks that each recompute the probabilities: one owns rows of
// q_grad, the other keys of k_grad and v_grad. No sum is shared, so the bits repeat.
#include <algorithm>

#include "attention/cpu_tiles.h"
#include "ops/attention/attention.h"

namespace jk {
namespace cpu {
namespace {

// A key task's keys, which share the cost of reading each block of rows.
constexpr int kTaskKeys = 2 * kBlockKeys;

// A block of rows, and the gradient of its scores against one tile of keys.
class BlockGradient {
 public:
  BlockGradient(const AttentionBackwardArgs& args, const QueryBlock& block, Arena& arena)
      : terms(args, block),
        weights(arena.Take(kBlockKeys, kBlockRows)),
        score_grads(arena.Take(kBlockKeys, kBlockRows)),
        args_(args),
        rows_(block.rows),
        q_(arena.Take(PaddedDim(args.cache.head_dim), kBlockRows)),
        out_grad_(arena.Take(PaddedDim(args.cache.head_dim), kBlockRows)) {
    const int head_dim = args.cache.head_dim;
    const Matrix spare = arena.Take(2, PaddedDim(head_dim));
    ReadTransposed(args, block, args.q, spare[0], q_);
    ReadTransposed(args, block, args.out_grad, spare[0], out_grad_);
    for (int row = 0; row < rows_; ++row) {
      const int64_t index = QueryRow(args, block, row).index;
      ReadRow(args, args.out, index, spare[0]);
      ReadRow(args, args.out_grad, index, spare[1]);
      Floats sum = {};
      for (int d = 0; d < head_dim; d += kLanes) sum += Load(spare[0] + d) * Load(spare[1] + d);
      mean_[row] = Sum(sum), lse_[row] = args.lse[index];
    }
  }

  void Compute(int first_key, int keys, Matrix k, Matrix v) const {
    Multiply(weights, AsIs(k), q_, keys, rows_, args_.cache.head_dim, false);
    Multiply(score_grads, AsIs(v), out_grad_, keys, rows_, args_.cache.head_dim, false);
    terms.Adjust(first_key, keys, weights);
    const float inverse_cap = args_.softcap > 0 ? 1 / args_.softcap : 0;
    for (int row = 0; row < rows_; row += kLanes) {
      const Floats lse = Load(lse_ + row), mean = Load(mean_ + row);
      for (int key = 0; key < keys; ++key) {
        const Floats z = Load(weights[key] + row), p = Exp(z - lse), tanh = z * inverse_cap;
        const Floats grad = p * (Load(score_grads[key] + row) - mean) * (1.0f - tanh * tanh);
        Store(weights[key] + row, z == -Infinity() ? 0.0f : p);
        Store(score_grads[key] + row, z == -Infinity() ? 0.0f : grad);
      }
    }
  }

  const RowTerms terms;
  const Matrix weights, score_grads;  // [key][row]

 private:
  const AttentionBackwardArgs& args_;
  const int rows_;
  const Matrix q_, out_grad_;  // [d][row]
  float lse_[kBlockRows] = {}, mean_[kBlockRows] = {};
};

void QueryGradient(const AttentionBackwardArgs& args, const QueryBlock& block, Arena arena) {
  const int head_dim = args.cache.head_dim, dim = PaddedDim(head_dim);
  const Matrix k = arena.Take(kBlockKeys, dim), v = arena.Take(kBlockKeys, dim);
  const Matrix q_grad = arena.Take(kBlockRows, dim);
  const BlockGradient gradient(args, block, arena);
  std::fill(q_grad[0], q_grad[block.rows], 0.0f);
  for (int key = block.begin; key < block.end; key += kBlockKeys) {
    const int keys = Min(kBlockKeys, block.end - key);
    if (!gradient.terms.SeesAny(key, keys)) continue;
    ReadKeys(args, args.cache.k, block, key, keys, 0, k);
    ReadKeys(args, args.cache.v, block, key, keys, 0, v);
    gradient.Compute(key, keys, k, v);
    Multiply(q_grad, Transposed(gradient.score_grads), k, block.rows, head_dim, keys, true);
  }
  for (int row = 0; row < block.rows; ++row) {
    WriteRow(args, args.q_grad, QueryRow(args, block, row).index, q_grad[row], args.scale);
  }
}

void KeyGradient(const AttentionBackwardArgs& args, int s, int kv_head, int first_key,
                 Arena arena) {
  const int head_dim = args.cache.head_dim, dim = PaddedDim(head_dim);
  const int end_key = Min(first_key + kTaskKeys, args.capacity);
  const Matrix k = arena.Take(kTaskKeys, dim), v = arena.Take(kTaskKeys, dim);
  const Matrix k_grad = arena.Take(kTaskKeys, dim), v_grad = arena.Take(kTaskKeys, dim);
  const Matrix q = arena.Take(kBlockRows, dim), out_grad = arena.Take(kBlockRows, dim);
  std::fill(k_grad[0], k_grad[kTaskKeys], 0.0f);
  std::fill(v_grad[0], v_grad[kTaskKeys], 0.0f);
  const auto from = [&](Matrix tile, int key) { return Matrix{tile[key - first_key], dim}; };

  QueryBlock own = {s, kv_head};
  own.end = end_key;
  for (int key = first_key; key < end_key; key += kBlockKeys) {
    ReadKeys(args, args.cache.k, own, key, Min(kBlockKeys, end_key - key), 0, from(k, key));
    ReadKeys(args, args.cache.v, own, key, Min(kBlockKeys, end_key - key), 0, from(v, key));
  }

  const Sequence sequence = args.Describe(s);
  for (int first_row = 0; first_row < args.tokens * args.group; first_row += kBlockRows) {
    const QueryBlock block = args.Block(s, sequence, kv_head, first_row, kBlockRows);
    const int begin = Max(block.begin, first_key), end = Min(block.end, end_key);
    if (begin >= end || !RowTerms(args, block).SeesAny(begin, end - begin)) continue;
    Arena rest = arena;
    const BlockGradient gradient(args, block, rest);
    for (int row = 0; row < block.rows; ++row) {
      const int64_t index = QueryRow(args, block, row).index;
      ReadRow(args, args.q, index, q[row]);
      ReadRow(args, args.out_grad, index, out_grad[row]);
    }
    for (int key = begin; key < end; key += kBlockKeys) {
      const int keys = Min(kBlockKeys, end - key);
      gradient.Compute(key, keys, from(k, key), from(v, key));
      Multiply(from(v_grad, key), AsIs(gradient.weights), out_grad, keys, head_dim, block.rows,
               true);
      Multiply(from(k_grad, key), AsIs(gradient.score_grads), q, keys, head_dim, block.rows, true);
    }
  }

  for (int key = first_key; key < end_key; ++key) {
    const int64_t index = (int64_t{s} * args.capacity + key) * args.cache.heads + kv_head;
    WriteRow(args, args.k_grad, index, k_grad[key - first_key], args.scale);
    WriteRow(args, args.v_grad, index, v_grad[key - first_key], 1);
  }
}

}  // namespace
}  // namespace cpu

void AttentionBackward(const Device& device, const AttentionBackwardArgs& args) {
  using namespace cpu;
  RequireArenas(args);
  const int64_t key_tasks = CeilDiv(args.capacity, kTaskKeys), kv_heads = args.cache.heads;
  const int64_t per_head = key_tasks + CeilDiv(args.tokens * args.group, kBlockRows);
  const int64_t cost =
      int64_t{args.batches} * args.tokens * args.heads * Min(args.capacity, 1 << 16);
  // Under a causal mask the first keys and the last rows have the most work, and so go first.
  RunTasks(
      device, args, args.batches * kv_heads * per_head, cost * 32, [&](int64_t task, Arena arena) {
        const int s = task / per_head / kv_heads, kv_head = task / per_head % kv_heads;
        const int own = task % per_head;
        if (own < key_tasks) return KeyGradient(args, s, kv_head, own * kTaskKeys, arena);
        const int first_row = (per_head - 1 - own) * kBlockRows;
        QueryGradient(args, args.Block(s, args.Describe(s), kv_head, first_row, kBlockRows), arena);
      });
}

}  // namespace jk
