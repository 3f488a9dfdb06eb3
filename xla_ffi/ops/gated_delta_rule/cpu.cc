#include "ops/gated_delta_rule/cpu.h"

#include "cpu/prefetch.h"
#include "cpu/threads.h"

namespace jk {
namespace {

using namespace cpu;

// So many tokens are read once, and then meet each band of a slab of the state in turn.
constexpr int kBlockTokens = 12, kSlabColumns = 128, kSlabBands = kSlabColumns / kBandColumns;

struct Token {
  Head q, k;
  float decay, beta, overlap;  // q · k
  bool restarts;

  void Read(const DeltaArgs& args, const Span& span, int head, int t) {
    const int64_t at = args.KeyAt(span.first + t, head / args.Group());
    q.Read(args, args.q, at, args.scale), k.Read(args, args.k, at, 1);
    const Gates gates = args.GatesAt(span.first + t, head);
    decay = std::exp(gates.g), beta = gates.beta, overlap = q.Dot(k, args.key_dim);
    restarts = args.sequences.Restarts(span, t);
  }
};

// What a token's key and query read from a band.
struct Readings {
  Columns by_key = {}, by_query = {};

  JK_INLINE void Add(const Token& token, int d, const Columns& row) {
    by_key = by_key + row * token.k.x[d], by_query = by_query + row * token.q.x[d];
  }
};

// One band of one head of a span.
struct Band {
  const DeltaArgs& args;
  const Span& span;
  int head, column;

  int Count() const { return Min(args.value_dim - column, kBandColumns); }

  void Write(int t, const Columns& out) const {
    out.Write(args.dtype, args.out, args.OutAt(span.first + t, head) + column, Count());
  }

  // Writes the token's result, and returns what its key adds to the state, which is `level` times
  // what was read.
  JK_INLINE Columns Answer(int t, const Token& token, const Readings& read, float level) const {
    const Columns v =
        Columns::Read({args.v, args.dtype}, args.ValueAt(span.first + t, head) + column, Count());
    const Columns step = (v + read.by_key * -level) * token.beta;
    Write(t, read.by_query * level + step * token.overlap);
    return step;
  }
};

// Adds the last token's step, and reads the result for the next. It needs every register.
__attribute__((noinline)) Readings AddAndRead(StateBand& state, int dim, const Head& k,
                                              const Columns& step, const Token& next) {
  Readings read;
  for (int d = 0; d < dim; ++d) {
#pragma GCC unroll 4
    for (int i = 0; i < kBandVectors; ++i) {
      const Floats row = state.rows[d].v[i] += step.v[i] * k.x[d];
      read.by_key.v[i] += row * next.k.x[d], read.by_query.v[i] += row * next.q.x[d];
    }
  }
  return read;
}

// Within a block, the decays gather in one factor, which saves a product for each element.
void RunBlock(const Band& band, StateBand& state, const Token* tokens, int first, int count) {
  constexpr float kLowestLevel = 0x1p-30f;
  const int dim = band.args.key_dim;
  float level = 1;
  Columns step = {};
  const Head zeros = {}, *k = &zeros;
  for (int i = 0; i < count; ++i) {
    const Token& token = tokens[i];
    if (token.restarts) state.Clear(dim), step = {}, k = &zeros, level = 1;
    const Readings read = AddAndRead(state, dim, *k, step, token);
    level *= token.decay;
    step = band.Answer(first + i, token, read, level), k = &token.k;
    if (level >= kLowestLevel && i + 1 < count) {
      step = step * (1 / level);
    } else {
      Update{k, level, step}.Apply(state, dim);
      step = {}, k = &zeros, level = 1;
    }
  }
}

void RunSlab(const DeltaArgs& args, const Span& span, int head, int first_column) {
  const auto for_bands = [&](auto body) {
    for (int i = 0; i < kSlabBands && first_column + i * kBandColumns < args.value_dim; ++i) {
      body(i, Band{args, span, head, first_column + i * kBandColumns});
    }
  };
  if (!span.Runs()) {
    const Floats filler = Splat(span.Filler());
    return for_bands([&](int, const Band& band) {
      for (int t = 0; t < span.tokens; ++t) band.Write(t, {filler, filler, filler, filler});
    });
  }
  const auto prefetch = [&](const void* array, int64_t at, int size) {
    const int bytes = SizeOf(args.dtype);
    for (int i = 0; i < size * bytes; i += 64) PrefetchAhead(array, at * bytes + i);
  };

  StateBand state[kSlabBands];
  const int64_t start = args.StateAt(span, head);
  for_bands([&](int i, const Band& band) {
    state[i].Read(args, span.Continues() ? args.initial : nullptr, start + band.column,
                  band.Count());
  });
  Token tokens[kBlockTokens];
  for (int first = 0; first < span.tokens; first += kBlockTokens) {
    const int count = Min(kBlockTokens, span.tokens - first);
    for (int i = 0; i < count; ++i) {
      const int64_t later = span.first + first + i + kBlockTokens;
      for (const void* array : {args.q, args.k})
        prefetch(array, args.KeyAt(later, head / args.Group()), args.key_dim);
      prefetch(args.v, args.ValueAt(later, head) + first_column, kSlabColumns);
      tokens[i].Read(args, span, head, first + i);
    }
    for_bands([&](int i, const Band& band) { RunBlock(band, state[i], tokens, first, count); });
  }
  for_bands([&](int i, const Band& band) {
    state[i].Write(args, args.final, start + band.column, band.Count());
  });
}

// One token, on a state of whole bands where it lies. Memory bounds this, so the next head's state
// is sent for meanwhile.
void StepInPlace(const DeltaArgs& args, const Span& span, int head) {
  Token token;
  token.Read(args, span, head, 0);
  const int dim = args.key_dim;
  const int64_t start = args.StateAt(span, head), stride = args.value_dim;
  const float* next = args.initial + start + dim * stride;
  const auto row_at = [&](int column, int d) JK_LAMBDA {
    PrefetchLinesAhead<kBandColumns / 2>(next, 0), next += kBandColumns / 2;
    const float* from = args.initial + start + d * stride + column;
    return Columns{
        {Load(from), Load(from + kLanes), Load(from + 2 * kLanes), Load(from + 3 * kLanes)}};
  };
  for (int column = 0; column < args.value_dim; column += kBandColumns) {
    Readings read;
    for (int d = 0; d < dim; ++d) read.Add(token, d, row_at(column, d));
    const Columns step = Band{args, span, head, column}.Answer(0, token, read, token.decay);
    float* to = args.final + start + column;
    for (int d = 0; d < dim; ++d, to += stride) {
      const Columns row = row_at(column, d) * token.decay + step * token.k.x[d];
      for (int i = 0; i < kBandVectors; ++i) Store(to + i * kLanes, row.v[i]);
    }
  }
}

}  // namespace

void DeltaRule(const Device& device, const DeltaArgs& args) {
  const Sequences& sequences = args.sequences;
  const bool malformed = sequences.Malformed();
  const int64_t spans = sequences.Spans();
  if (spans == 0) return;
  const int64_t cost = (sequences.AllTokens() / spans + 1) * args.key_dim * args.value_dim;
  const bool may_step = args.initial && args.final && args.value_dim % kBandColumns == 0;
  ParallelFor(device, spans * args.value_heads, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      // Where spans differ in length, a range of tasks should have some of each.
      const int s = sequences.starts ? task % spans : task / args.value_heads;
      const int head = sequences.starts ? task / spans : task % args.value_heads;
      const Span span = sequences.At(s, malformed);
      if (may_step && span.tokens == 1 && span.Continues()) {
        StepInPlace(args, span, head);
      } else {
        for (int column = 0; column < args.value_dim; column += kSlabColumns)
          RunSlab(args, span, head, column);
      }
    }
  });
}

}  // namespace jk
