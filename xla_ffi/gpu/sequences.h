// How a warp finds its part of common/sequences.h. All of its lanes must call these.
#pragma once

#include "common/sequences.h"
#include "gpu/mma.h"

namespace jk::gpu {

JK_DEVICE bool AreMalformed(const Sequences& sequences) {
  return sequences.starts && Ballot(sequences.Malformed(Lane(), kWarpSize)) != 0;
}

JK_DEVICE Span FindSpan(const Sequences& sequences, int s) {
  return sequences.At(s, AreMalformed(sequences));
}

// Some of a span's tokens. It may have none.
struct SpanPart {
  Span span;
  int begin, end;
};

// Span s owns the numbers from First(s) / size + s, which leaves room for all of its parts.
inline int64_t PartNumbers(const Sequences& sequences, int size) {
  return sequences.AllTokens() / size + sequences.Spans();
}

template <int kSize>
JK_DEVICE SpanPart FindPart(const Sequences& sequences, int number) {
  const bool malformed = AreMalformed(sequences);
  const auto first_number = [&](int s) { return int(sequences.First(s, malformed) / kSize) + s; };
  int s = 0;
  for (int count = sequences.Spans(); count > 1; count -= count / 2) {
    if (first_number(s + count / 2) <= number) s += count / 2;
  }
  const Span span = sequences.At(s, malformed);
  const int begin = (number - first_number(s)) * kSize;
  return {span, begin, Min(begin + kSize, span.tokens)};
}

}  // namespace jk::gpu
