// The sequences of a recurrent op: the rows of a dense batch, or a ragged batch whose states lie in
// a pool.
#pragma once

#include "common/platform.h"

namespace jk {

class Call;

// One sequence's tokens in a call.
struct Span {
  enum class Kind { kIdle, kBad, kFresh, kContinued };

  int64_t first;
  int tokens;
  int state;  // its index among the states
  Kind kind;

  JK_INLINE bool Runs() const { return kind >= Kind::kFresh; }
  JK_INLINE bool Continues() const { return kind == Kind::kContinued; }
  // The results of one that does not run.
  JK_INLINE float Filler() const { return kind == Kind::kBad ? NaN() : 0; }
};

struct Sequences {
  int32_t count;
  int32_t tokens;  // of each row, or if `is_ragged`, of all sequences together
  bool is_ragged;
  const int32_t* segments;  // dense only, and optional
  // Ragged only. Without starts, each sequence has one token.
  const int32_t *slots, *lengths, *starts;
  int32_t pool;

  // The padding after the last sequence is one more span.
  JK_INLINE int Spans() const { return count + (starts != nullptr); }
  JK_INLINE int64_t AllTokens() const { return is_ragged ? tokens : int64_t{count} * tokens; }
  JK_INLINE bool HasOneTokenEach() const { return is_ragged ? !starts : tokens == 1; }

  // Whether one of these starts breaks their rule: from 0, never falling, within the tokens.
  JK_INLINE bool Malformed(int first = 0, int step = 1) const {
    bool found = false;
    for (int i = first; starts && i <= count; i += step) {
      found |= i == 0 ? starts[0] != 0 : starts[i] < starts[i - 1] || starts[i] > tokens;
    }
    return found;
  }

  // If the starts are malformed, the first span has all tokens, and is bad.
  JK_INLINE int64_t First(int s, bool malformed) const {
    if (!starts) return is_ragged ? s : int64_t{s} * tokens;
    return s > count || (malformed && s > 0) ? tokens : malformed ? 0 : starts[s];
  }

  JK_INLINE Span At(int s, bool malformed) const {
    using Kind = Span::Kind;
    const int64_t first = First(s, malformed);
    const int own = First(s + 1, malformed) - first;
    if (!is_ragged) return {first, own, s, Kind::kContinued};
    if (malformed) return {first, own, 0, Kind::kBad};
    if (s == count || own == 0 || lengths[s] == 0) return {first, own, 0, Kind::kIdle};
    if (lengths[s] < own || !InRange(slots[s], pool)) return {first, own, 0, Kind::kBad};
    return {first, own, slots[s], lengths[s] == own ? Kind::kFresh : Kind::kContinued};
  }

  // Whether a new segment starts at token t of a span.
  JK_INLINE bool Restarts(const Span& span, int t) const {
    return segments && t > 0 && segments[span.first + t] != segments[span.first + t - 1];
  }
};

// From the operand segment_ids.
Sequences ReadRows(const Call& call, int64_t rows, int64_t tokens);
// From the operands slots, context_lens and query_starts.
Sequences ReadRagged(const Call& call, int64_t tokens, int64_t pool);

}  // namespace jk
