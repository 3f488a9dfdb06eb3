// Attention over a paged cache.
#pragma once

#include "attention/pieces.h"
#include "common/device.h"
#include "common/paged_cache.h"

namespace jk {

class Call;

// Lengths and row counts stay below this, so that tile arithmetic fits in an int.
inline constexpr int kMaxAttentionIndex = INT32_MAX - (1 << 16);

// On a GPU, heads are padded to a power of two from this, and a partial row has some floats more.
inline constexpr int kNarrowestTile = 64, kPartialPadding = 4;
// Latent heads, and others too large for one warp, are padded to these.
inline constexpr int kWideKeyDim = 576, kWideValueDim = 512;
// A GPU's decode takes a sequence with several queries if they fit this many rows of a KV head.
inline constexpr int kDecodeRows = 16;
// The fewest keys in a piece of a context that a GPU's prefill has cut.
inline constexpr int kShortestPiece = 1024;

struct Sequence {
  int first_token, queries;
  int length;  // 0 if bad
  bool bad;    // the length is negative, or beyond the table
};

// Rows that share a KV head and are computed together. A sequence's rows are numbered
// token * group + (head within the group).
struct QueryBlock {
  int sequence, kv_head;
  int first_token, first_position;  // of the sequence's first query
  int first_row, rows;
  int begin, end;              // some row sees each of these keys
  int clear_begin, clear_end;  // every row sees these
  bool bad;

  JK_INLINE bool NeedsMask(int first_key, int keys) const {
    return first_key < clear_begin || first_key + keys > clear_end;
  }
};

// `batches` independent problems share the cache. Tokens and sequences are numbered across them.
struct AttentionArgs {
  DType dtype;
  const void* q;  // [batches, tokens, heads, head_dim]
  void* out;      // [batches, tokens, heads, value_dim]
  float* lse;     // [batches, tokens, heads]
  PagedCache cache;
  int batches, tokens, sequences, heads, group;

  const int32_t* tables = nullptr;
  const int32_t* lengths = nullptr;
  int table_width = 1, capacity = 0;
  const int32_t* starts = nullptr;  // [batches, sequences + 1]; null gives each one token
  int decode_queries = 1;           // Sequences with more go to prefill.
  bool exact = false;

  // Packed sequences are one batch, whose tables share `capacity` entries. Only the first `*live`
  // of them have queries. With a window, each token may say which key is its first.
  const int32_t *table_starts = nullptr, *live = nullptr, *first_keys = nullptr;

  float scale, softcap = 0;
  int window = INT32_MAX;
  AnyFloats slopes, sinks;

  // Sized by Python. Scratch has a row for each worker; partials hold the sums of split contexts.
  float *scratch = nullptr, *partials = nullptr;
  int64_t scratch_rows = 0, scratch_floats = 0, partial_floats = 0;
  // With a plan, a GPU decodes by the pieces of pieces.h, and cuts no prefill.
  void* plan = nullptr;
  int64_t plan_bytes = 0;
  bool may_share = false;  // whether the plan may put several sequences in a tile

  JK_INLINE int AllSequences() const { return batches * sequences; }
  // Of each batch. It reads the device's memory.
  JK_INLINE int LiveSequences() const { return live ? Min<uint32_t>(*live, sequences) : sequences; }
  bool MayPrefill() const { return starts && sequences > 0 && tokens > decode_queries; }

  // Malformed starts give sequences that stay within their own batch.
  JK_INLINE Sequence Describe(int s) const {
    Sequence sequence;
    if (starts) {
      const int batch = batches == 1 ? 0 : s / sequences;
      const int first = Min(Max(starts[s + batch], 0), tokens);
      sequence.first_token = batch * tokens + first;
      sequence.queries = Min(Max(starts[s + batch + 1], first), tokens) - first;
    } else {
      sequence.first_token = s, sequence.queries = 1;
    }
    const int length = lengths[s], skipped = table_starts ? table_starts[s] : 0;
    sequence.bad = length < 0 || skipped < 0 || length > capacity - skipped;
    sequence.length = sequence.bad ? 0 : length;
    return sequence;
  }

  // Whether entry i of one batch's starts breaks their rule: from 0, never falling, within q.
  JK_INLINE bool BadStart(const int32_t* own, int i) const {
    return i == 0 ? own[0] != 0 : own[i] < own[i - 1] || own[i] > tokens;
  }

  JK_INLINE int PageOf(int sequence, int column) const {
    return tables[(table_starts ? table_starts[sequence] : int64_t{sequence} * table_width) +
                  column];
  }

  // The query at `position` sees the keys from FirstKey up to EndKey.
  JK_INLINE int FirstKey(int token, int position) const {
    if (first_keys) return Max(Min(first_keys[token], position), 0);
    return position < window ? 0 : position - window + 1;
  }
  JK_INLINE int EndKey(int position) const { return Max(position + 1, 0); }

  JK_INLINE QueryBlock Block(int s, const Sequence& sequence, int kv_head, int first_row,
                             int max_rows) const {
    const int rows = Min(max_rows, sequence.queries * group - first_row);
    const int origin = sequence.length - sequence.queries;
    const bool one = sequence.queries == 1;
    const int first = one ? 0 : first_row / group, last = one ? 0 : (first_row + rows - 1) / group;
    QueryBlock block{s, kv_head, sequence.first_token, origin, first_row, rows};
    block.begin = FirstKey(sequence.first_token + first, origin + first);
    block.clear_begin = FirstKey(sequence.first_token + last, origin + last);
    block.end = EndKey(origin + last), block.clear_end = EndKey(origin + first);
    block.bad = sequence.bad;
    return block;
  }

  // Prefill finds its blocks of `rows` rows without a plan from the host. Sequence s owns the
  // numbers from FirstBlockNumber, which leaves room for all of its blocks and few to spare.
  JK_INLINE int FirstBlockNumber(int s, int rows) const {
    return Describe(s).first_token * group / rows + s;
  }
  int64_t BlockNumbers(int rows) const {
    const int64_t numbers = int64_t{batches} * tokens * group / rows + AllSequences();
    Require(numbers * cache.heads < kMaxAttentionIndex, "too many queries for one call");
    return numbers;
  }

  JK_INLINE bool Decodes(const Sequence& sequence) const {
    return InRange(sequence.queries - 1, decode_queries);
  }

  // It has no rows if the number is spare, or if decode has the sequence.
  JK_INLINE QueryBlock NumberedBlock(int s, int number, int kv_head, int rows) const {
    const Sequence sequence = Describe(s);
    const int own = number - FirstBlockNumber(s, rows);
    if (sequence.queries <= decode_queries) return {};
    if (!InRange(own, CeilDiv(sequence.queries * group, rows))) return {};
    return Block(s, sequence, kv_head, own * rows, rows);
  }

  // Bisection: the last of `count` sequences from `first` that has begun.
  template <typename Predicate>
  JK_INLINE static int LastSequence(int first, int count, Predicate begun) {
    for (; count > 1; count -= count / 2) {
      if (begun(first + count / 2)) first += count / 2;
    }
    return first;
  }
};

// Reads q, scale, window, softcap and scratch. The cache must be set.
void ReadAttentionArgs(const Call& call, AttentionArgs& args);

void Attend(const Device& device, const AttentionArgs& args);
// Writes `plan`. It needs no queries, results or keys.
void PlanPieces(const Device& device, const AttentionArgs& args);

}  // namespace jk
