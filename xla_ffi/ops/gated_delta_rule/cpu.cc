#include "ops/gated_delta_rule/cpu.h"

#include "cpu/prefetch.h"
#include "cpu/threads.h"

namespace jk {
namespace {

using namespace cpu;

constexpr int kTokensAhead = 2;

void RunBand(const DeltaArgs& args, const Span& span, int head, int column) {
  const int dim = args.key_dim, count = Min(args.value_dim - column, kBandColumns);
  const auto write = [&](int t, const Columns& out) {
    out.Write(args.dtype, args.out, args.OutAt(span.first + t, head) + column, count);
  };
  if (!span.Runs()) {
    const Floats filler = Splat(span.Filler());
    for (int t = 0; t < span.tokens; ++t) write(t, {filler, filler, filler, filler});
    return;
  }
  const auto prefetch = [&](const void* array, int64_t at, int size) {
    const int bytes = SizeOf(args.dtype);
    for (int i = 0; i < size * bytes; i += 64) PrefetchAhead(array, at * bytes + i);
  };

  StateBand state;
  state.Read(args, span.Continues() ? args.initial : nullptr, args.StateAt(span, head) + column,
             count);
  Head q, keys[2];
  Update pending;
  for (int t = 0; t < span.tokens; ++t) {
    const int64_t token = span.first + t, at = args.KeyAt(token, head / args.Group());
    for (const void* array : {args.q, args.k})
      prefetch(array, at + kTokensAhead * args.key_stride, dim);
    prefetch(args.v, args.ValueAt(token + kTokensAhead, head) + column, count);
    Head& k = keys[t % 2];
    q.Read(args, args.q, at, args.scale), k.Read(args, args.k, at, 1);
    const Gates gates = args.GatesAt(token, head);
    const Columns v =
        Columns::Read({args.v, args.dtype}, args.ValueAt(token, head) + column, count);

    Columns by_key = {}, by_query = {};
    if (args.sequences.Restarts(span, t)) {
      state.Clear(dim);
    } else {
      pending.Apply(state, dim, [&](int d, const Columns& row) JK_LAMBDA {
        by_key = by_key + row * k.x[d], by_query = by_query + row * q.x[d];
      });
    }
    const float decay = std::exp(gates.g);
    pending = {&k, decay, (v + by_key * -decay) * gates.beta};
    write(t, by_query * decay + pending.step * q.Dot(k, dim));
  }
  if (!args.final) return;
  pending.Apply(state, dim);
  state.Write(args, args.final, args.StateAt(span, head) + column, count);
}

}  // namespace

void DeltaRule(const Device& device, const DeltaArgs& args) {
  const Sequences& sequences = args.sequences;
  const bool malformed = sequences.Malformed();
  const int64_t spans = sequences.Spans();
  if (spans == 0) return;
  const int64_t cost = (sequences.AllTokens() / spans + 1) * args.key_dim * args.value_dim;
  // Spans differ in length, so a range of tasks should have some of each.
  ParallelFor(device, spans * args.value_heads, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      for (int column = 0; column < args.value_dim; column += kBandColumns)
        RunBand(args, sequences.At(task % spans, malformed), task / spans, column);
    }
  });
}

}  // namespace jk
