#include "common/sequences.h"

#include "common/call.h"

namespace jk {
namespace {

int32_t Counted(int64_t count) {
  Require(count < 1 << 30, "too many tokens, sequences or states");
  return count;
}

const int32_t* Integers(const Buffer& buffer, int64_t count) {
  return buffer.Expect(DType::kInt32, count).as<const int32_t>();
}

}  // namespace

Sequences ReadRows(const Call& call, int64_t rows, int64_t tokens) {
  return {Counted(rows), Counted(tokens), false,
          Integers(call.OptionalIn("segment_ids"), rows * tokens)};
}

Sequences ReadRagged(const Call& call, int64_t tokens, int64_t pool) {
  const Buffer slots = call.In("slots"), starts = call.OptionalIn("query_starts");
  const int32_t count = Counted(slots.size());
  Require(starts || tokens == count, "without query_starts, each sequence has one token");
  return {count,
          Counted(tokens),
          true,
          nullptr,
          Integers(slots, count),
          Integers(call.In("context_lens"), count),
          Integers(starts, count + 1),
          Counted(pool)};
}

}  // namespace jk
