// Attention on the CPU. Decode puts keys in the lanes, and splits long contexts when sequences and
// heads alone would leave threads idle. Prefill puts rows in the lanes, and its tiles lie at fixed
// positions, so a row does not depend on the others. An exact call sends every row there.
#include <algorithm>
#include <cmath>

#include "attention/cpu_pages.h"

namespace jk {
namespace cpu {
namespace {

constexpr int kDecodeKeys = 32;  // a tile of float32 keys stays in L1

class Decode {
 public:
  explicit Decode(const AttentionArgs& args) : args_(args), dim_(PaddedDim(args.cache.head_dim)) {
    const int64_t floats = int64_t{args.AllSequences()} * args.heads * (dim_ + kPieceStatistics);
    max_pieces_ = Max<int64_t>(args.partial_floats / Max<int64_t>(floats, 1), 1);
  }

  void Run(const Device& device) const {
    const int64_t per_sequence = int64_t{args_.cache.heads} * max_pieces_;
    int64_t keys = 0;
    for (int s = 0; s < args_.AllSequences(); ++s) keys += Keys(args_.Describe(s));
    ArenasOf(args_).Run(device, args_.AllSequences() * per_sequence, 2 * keys * args_.heads * dim_,
                        [&](int64_t task, Arena arena) {
                          const int kv_heads = args_.cache.heads, own = task % per_sequence;
                          RunPiece(task / per_sequence, own % kv_heads, own / kv_heads, arena);
                        });
    const int64_t rows = int64_t{args_.AllSequences()} * args_.heads;
    if (max_pieces_ == 1 || rows == 0) return;
    const int64_t pieces = Min<int64_t>(keys / args_.AllSequences() / kMinPieceKeys, max_pieces_);
    ParallelFor(device, rows, 4 * pieces * dim_, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) Merge(row / args_.heads, row % args_.heads);
    });
  }

 private:
  int Keys(const Sequence& sequence) const {
    return sequence.queries == 1 ? Min(sequence.length, args_.window) : 0;
  }
  int Pieces(const Sequence& sequence) const {
    return std::clamp<int64_t>(Keys(sequence) / kMinPieceKeys, 1, max_pieces_);
  }
  // The values, then the peak and the total.
  float* Partial(int s, int head, int piece) const {
    return args_.partials +
           ((int64_t{s} * args_.heads + head) * max_pieces_ + piece) * (dim_ + kPieceStatistics);
  }

  void RunPiece(int s, int kv_head, int piece, Arena arena) const {
    const Sequence sequence = args_.Describe(s);
    const int pieces = Pieces(sequence);
    if (sequence.queries != 1 || piece >= pieces) return;
    const Matrix q = arena.Take(kBlockRows, dim_), out = arena.Take(kBlockRows, dim_);
    const Matrix tile = arena.Take(kDecodeKeys, dim_), scores = arena.Take(kBlockRows, kDecodeKeys);

    for (int first_row = 0; first_row < args_.group; first_row += kBlockRows) {
      QueryBlock block = args_.Block(s, sequence, kv_head, first_row, kBlockRows);
      const int64_t share = CeilDiv(CeilDiv(Keys(sequence), pieces), kDecodeKeys) * kDecodeKeys;
      block.begin = Min<int64_t>(block.begin + piece * share, block.end);
      block.end = Min<int64_t>(block.begin + share, block.end);
      const QueryRow first(args_, block, 0);
      float peak[kBlockRows], total[kBlockRows];
      std::fill_n(peak, block.rows, -Infinity());
      std::fill_n(total, block.rows, block.bad ? NaN() : 0);
      ReadRows(args_.dtype, args_.q, RowsOf(args_, block), args_.cache.head_dim, q);
      std::fill(out[0], out[block.rows], 0.0f);

      for (int key = block.begin; key < block.end; key += kDecodeKeys) {
        const int keys = Min(kDecodeKeys, block.end - key), head_dim = args_.cache.head_dim;
        ReadKeys(args_, args_.cache.k, block, key, keys, NaN(), tile);
        MultiplyTransposed(scores, q, tile, block.rows, keys, head_dim, false);
        for (int row = 0; row < block.rows; ++row) {
          Adjust(kv_head, first.head + row, key - first.position, keys, scores[row]);
          Absorb(scores[row], out[row], peak[row], total[row]);
        }
        if (args_.cache.v.contiguous()) {
          if (!args_.cache.is_latent) ReadKeys(args_, args_.cache.v, block, key, keys, 0, tile);
          Multiply(out, AsIs(scores), tile, block.rows, args_.cache.value_dim, keys, true);
        } else {
          const Matrix columns{tile.data, kDecodeKeys};
          ReadValueColumns(args_, block, key, keys, columns);
          MultiplyTransposed(out, scores, columns, block.rows, head_dim, keys, true);
        }
      }

      for (int row = 0; row < block.rows; ++row) {
        if (pieces == 1) {
          Finish(first.index + row, out[row], peak[row], total[row]);
        } else {
          float* end = std::copy_n(out[row], dim_, Partial(s, first.head + row, piece));
          end[0] = peak[row], end[1] = total[row];
        }
      }
    }
  }

  // `distance` is the first key's position less the query's.
  void Adjust(int kv_head, int head, int distance, int keys, float* scores) const {
    const float scale = args_.scale * args_.cache.k.Scale(kv_head), cap = args_.softcap;
    for (int i = 0; i < kDecodeKeys; i += kLanes) {
      const Ints key = LaneIds() + i;
      Floats z = Capped(Load(scores + i) * scale, cap);
      if (args_.slopes) z += args_.slopes[head] * __builtin_convertvector(key + distance, Floats);
      Store(scores + i, key < keys ? z : -Infinity());
    }
  }

  // Turns a row's scores into weights, and brings its sums to the new peak.
  void Absorb(float* scores, float* out, float& peak, float& total) const {
    Floats largest = Splat(peak), sum = {};
    for (int i = 0; i < kDecodeKeys; i += kLanes) largest = Larger(Load(scores + i), largest);
    if (const float new_peak = Largest(largest); new_peak > peak) {
      const float decay = std::exp(peak - new_peak);
      for (int d = 0; d < dim_; d += kLanes) Store(out + d, Load(out + d) * decay);
      total *= decay, peak = new_peak;
    }
    const Floats base = Base(Splat(peak));
    for (int i = 0; i < kDecodeKeys; i += kLanes) {
      const Floats weights = Exp(Load(scores + i) - base);
      Store(scores + i, weights);
      sum += weights;
    }
    total += Sum(sum);
  }

  // The sum is made in the first piece.
  void Merge(int s, int head) const {
    const Sequence sequence = args_.Describe(s);
    const int pieces = Pieces(sequence);
    if (pieces == 1) return;
    float peak = -Infinity(), total = 0;
    for (int piece = 0; piece < pieces; ++piece) peak = Max(peak, Partial(s, head, piece)[dim_]);
    float* sum = Partial(s, head, 0);
    for (int piece = 0; piece < pieces; ++piece) {
      const float* partial = Partial(s, head, piece);
      const float weight = std::exp(partial[dim_] - Base(Splat(peak))[0]);
      total += weight * partial[dim_ + 1];
      for (int d = 0; d < dim_; d += kLanes) {
        Store(sum + d, (piece > 0 ? Load(sum + d) : Floats{}) + weight * Load(partial + d));
      }
    }
    Finish(int64_t{sequence.first_token} * args_.heads + head, sum, peak, total);
  }

  void Finish(int64_t index, float* values, float peak, float total) const {
    const float value_scale = args_.cache.v.Scale(index % args_.heads / args_.group);
    QueriesOf(args_).Finish(index, values, peak, total, value_scale);
  }

  const AttentionArgs& args_;
  const int dim_;
  int max_pieces_;
};

void PrefillBlock(const AttentionArgs& args, const QueryBlock& block, Arena arena) {
  const int head_dim = args.cache.head_dim;
  BlockAttention attention(QueriesOf(args), RowsOf(args, block), arena);
  if (block.bad) attention.Spoil();
  const Matrix tile = attention.tile;
  const RowTerms terms(args, block);
  for (int key = block.begin, keys; key < block.end; key += keys) {
    keys = Min(kBlockKeys - key % kBlockKeys, block.end - key);
    ReadKeys(args, args.cache.k, block, key, keys, NaN(), tile);
    attention.Score(keys);
    terms.Adjust(key, keys, attention.scores);
    attention.Absorb(keys);

    const bool split = !args.cache.v.contiguous();
    const Matrix stored = split ? Matrix{tile.data, kBlockKeys} : tile;
    if (split) {
      ReadValueColumns(args, block, key, keys, stored);
    } else if (!args.cache.is_latent) {
      ReadKeys(args, args.cache.v, block, key, keys, 0, stored);
    }
    const Strided values = split ? AsIs(stored) : Transposed(stored);
    if (block.NeedsMask(key, keys) &&
        !AllFinite(stored, split ? head_dim : keys, split ? keys : head_dim)) {
      attention.AddVisibleValues(values, keys,
                                 [&](int row, int i) { return terms.Visible(row, key + i); });
    } else {
      attention.AddValues(values, keys);
    }
  }
  attention.Finish(args.cache.v.Scale(block.kv_head));
}

void Prefill(const Device& device, const AttentionArgs& args) {
  int64_t cost = 0;
  for (int s = 0; s < args.AllSequences(); ++s) {
    const Sequence sequence = args.Describe(s);
    cost += int64_t{sequence.queries} * Min(sequence.length + 1, 1 << 16) * args.heads;
  }
  const int64_t numbers = args.BlockNumbers(kBlockRows), kv_heads = args.cache.heads;
  // Later rows see more keys, so they go first. Neighbouring tasks read the same keys.
  ArenasOf(args).Run(device, numbers * kv_heads, cost * 8, [&](int64_t task, Arena arena) {
    const int number = numbers - 1 - task % numbers;
    const int s = args.LastSequence(0, args.AllSequences(), [&](int s) {
      return args.FirstBlockNumber(s, kBlockRows) <= number;
    });
    const QueryBlock block = args.NumberedBlock(s, number, task / numbers, kBlockRows);
    if (block.rows > 0) PrefillBlock(args, block, arena);
  });
}

// Zeros for padding, and NaN for a whole batch whose starts are malformed.
void FillUnownedRows(const AttentionArgs& args) {
  for (int64_t batch = 0; batch < args.batches; ++batch) {
    const int32_t* starts = args.starts + batch * (args.sequences + 1);
    bool malformed = false;
    for (int i = 0; i <= args.sequences; ++i) malformed |= args.BadStart(starts, i);
    const int64_t first = batch * args.tokens + (malformed ? 0 : starts[args.sequences]);
    for (int64_t row = first * args.heads; row < (batch + 1) * args.tokens * args.heads; ++row) {
      QueriesOf(args).Finish(row, args.scratch, 0, malformed ? NaN() : 0, 1);
    }
  }
}

}  // namespace
}  // namespace cpu

void PlanPieces(const Device&, const AttentionArgs&) {
  Require(false, "the CPU decodes with no plan");
}

void Attend(const Device& device, const AttentionArgs& given) {
  AttentionArgs args = given;
  args.sequences = args.LiveSequences(), args.decode_queries = !args.exact;
  if (!args.exact) cpu::Decode(args).Run(device);
  if ((args.starts || args.exact) && args.sequences > 0) cpu::Prefill(device, args);
  if (args.starts) cpu::FillUnownedRows(args);
}

}  // namespace jk
