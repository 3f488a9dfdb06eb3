#include "ops/attention/cpu_block.h"

#include <algorithm>

namespace jk::cpu {
namespace {

// A bit for each key of a tile.
using KeyBits = uint64_t;
static_assert(kBlockKeys == 64);

KeyBits BitsBelow(int count) {
  return count <= 0 ? 0 : count >= 64 ? ~KeyBits{0} : (KeyBits{1} << count) - 1;
}

// Bit i is set where a comparison holds in lane i.
JK_INLINE KeyBits LaneBits(Ints holds) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(holds), __m512i(holds));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(holds));
#else
  return (holds[0] & 1) | (holds[1] & 2) | (holds[2] & 4) | (holds[3] & 8);
#endif
}

KeyBits WhereEqual(const int32_t* ids, int count, int32_t id) {
  KeyBits bits = 0;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) bits |= LaneBits(detail::Read<Ints>(ids + i) == id) << i;
  for (; i < count; ++i) bits |= KeyBits{ids[i] == id} << i;
  return bits;
}

KeyBits WhereNonzero(const uint8_t* bytes, int count) {
  KeyBits bits = 0;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) bits |= LaneBits(Widen8(bytes + i) != 0) << i;
  for (; i < count; ++i) bits |= KeyBits{bytes[i] != 0} << i;
  return bits;
}

// `span` without the positions at either end whose ids are outside the range of the others' ids.
Positions Trim(Positions span, const int32_t* ids, Positions others, const int32_t* other_ids) {
  const auto range = std::minmax_element(other_ids + others.begin, other_ids + others.end);
  const int32_t low = *range.first, high = *range.second;
  const auto within = [&](auto id) { return (low <= id) & (id <= high); };
  const auto none_from = [&](int i) { return !AnyLane(within(detail::Read<Ints>(ids + i))); };
  while (span.size() >= kLanes && none_from(span.begin)) span.begin += kLanes;
  while (span.size() >= kLanes && none_from(span.end - kLanes)) span.end -= kLanes;
  while (!span.empty() && !within(ids[span.begin])) ++span.begin;
  while (!span.empty() && !within(ids[span.end - 1])) --span.end;
  return span;
}

const int32_t* QueryIds(const DenseAttentionArgs& args, int batch) {
  return args.query_segments + int64_t{batch} * args.queries;
}

const int32_t* KeyIds(const DenseAttentionArgs& args, int batch) {
  return args.key_segments + int64_t{batch} * args.keys;
}

}  // namespace

Positions KeysSeenBy(const DenseAttentionArgs& args, int batch, Positions queries) {
  const Positions band{Max(queries.begin + args.lowest, 0),
                       Min(queries.end + args.highest, args.keys)};
  return args.key_segments ? Trim(band, KeyIds(args, batch), queries, QueryIds(args, batch)) : band;
}

Positions QueriesThatSee(const DenseAttentionArgs& args, int batch, Positions keys) {
  const Positions band{Max(keys.begin - args.highest, 0),
                       Min(keys.end - args.lowest, args.queries)};
  return args.key_segments ? Trim(band, QueryIds(args, batch), keys, KeyIds(args, batch)) : band;
}

void KeyHead::Read(const void* array, int dim, Positions keys, Matrix to) const {
  VisitFloat(args.dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(array);
    for (int key = keys.begin; key < keys.end; ++key) {
      // Other heads lie between the rows, so the hardware does not fetch the next ones by itself.
      PrefetchRow(data + Index(Min(key + kBlockKeys, args.keys - 1)) * dim, dim);
      WidenRow(data + Index(key) * dim, dim, to[key - keys.begin]);
    }
  });
}

DenseBlock::DenseBlock(const KeyHead& head, int first_row, int end_row)
    : args_(head.args), batch_(head.batch) {
  const int plane = args_.mask.Plane(batch_), group = args_.group;
  rows.count = Min(kBlockRows, end_row - first_row);
  for (int row = 0, query = first_row / group, own = first_row % group; row < rows.count; ++row) {
    const int query_head = head.kv_head * group + own;
    rows.index[row] = (int64_t{batch_} * args_.queries + query) * args_.heads + query_head;
    query_[row] = query;
    mask_[row] = args_.mask.data ? args_.mask.Row(plane, query_head, query) : nullptr;
    if (++own == group) own = 0, ++query;
  }
}

Positions DenseBlock::Keys() const {
  return KeysSeenBy(args_, batch_, {query_[0], query_[rows.count - 1] + 1});
}

Positions DenseBlock::Select(Positions keys) {
  const int count = keys.size();
  KeyBits seen[kBlockRows], by_any = 0, by_all = ~KeyBits{0};
  KeyBits in_segment = BitsBelow(count), unmasked = in_segment;
  const int32_t* ids = args_.query_segments ? QueryIds(args_, batch_) : nullptr;
  for (int row = 0; row < rows.count; ++row) {
    if (ids && (row == 0 || ids[query_[row]] != ids[query_[row - 1]])) {
      in_segment = WhereEqual(KeyIds(args_, batch_) + keys.begin, count, ids[query_[row]]);
    }
    if (const uint8_t* mask = mask_[row]; mask && (row == 0 || mask != mask_[row - 1])) {
      unmasked = args_.mask.keys > 1 ? WhereNonzero(mask + keys.begin, count)
                                     : BitsBelow(*mask ? count : 0);
    }
    const int own = query_[row] - keys.begin;
    const KeyBits in_band = BitsBelow(own + args_.highest + 1) & ~BitsBelow(own + args_.lowest);
    seen[row] = in_band & in_segment & unmasked;
    by_any |= seen[row], by_all &= seen[row];
  }
  if (by_any == 0) return {};

  const int first = __builtin_ctzll(by_any), end = 64 - __builtin_clzll(by_any);
  hides_some_ = by_all >> first != BitsBelow(end - first);
  for (int row = 0; hides_some_ && row < rows.count; ++row) {
    seen_[0][row] = seen[row] >> first, seen_[1][row] = seen[row] >> first >> 32;
  }
  return {keys.begin + first, keys.begin + end};
}

void DenseBlock::Adjust(int keys, Matrix scores) const {
  const float scale = args_.scale, cap = args_.softcap;
  const bool hides_some = hides_some_;
  for (int row = 0, count = rows.count; row < count; row += kLanes) {
    for (int key = 0; key < keys; ++key) {
      const Floats z = Capped(Load(scores[key] + row) * scale, cap);
      Store(scores[key] + row, hides_some ? (Visible(row, key) ? z : -Infinity()) : z);
    }
  }
}

}  // namespace jk::cpu
