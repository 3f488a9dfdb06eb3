#include "attention/cpu_pages.h"

namespace jk::cpu {
namespace {

template <typename Visitor>
void VisitStored(DType dtype, Visitor visit) {
  if (dtype == DType::kFp8) return visit(Fp8{});
  if (dtype == DType::kFp8Fnuz) return visit(Fp8Fnuz{});
  VisitFloat(dtype, visit);
}

// A key of a split cache, whose runs of 16 bytes are `stride` elements apart.
template <typename T>
JK_INLINE void WidenRuns(const T* from, int64_t stride, int count, float* to) {
  constexpr int kRun = 16 / sizeof(T), kStep = Max(kRun, kLanes);
  for (int d = 0; d < count; d += kStep) {
    T joined[kStep] = {};
    for (int i = 0; i < kStep && d + i < count; i += kRun, from += stride) {
      std::memcpy(joined + i, from, 16);
    }
    WidenRow(joined, kStep, to + d);
  }
}

// Calls body(first, count, page, slot) for each part of the keys that lies on one page.
template <typename Body>
JK_INLINE void ForPages(const AttentionArgs& args, int sequence, int first_key, int keys,
                        Body body) {
  const int page_size = args.cache.page_size;
  int column = first_key / page_size, slot = first_key % page_size;
  for (int first = 0; first < keys; ++column, slot = 0) {
    const int count = Min(page_size - slot, keys - first);
    body(first, count, args.PageOf(sequence, column), slot);
    first += count;
  }
}

// Pages are scattered, so the hardware cannot guess the next one. Gives the rows of the keys one
// tile ahead, in order.
class Lookahead {
 public:
  Lookahead(const AttentionArgs& args, const PagedArray& array, const QueryBlock& block,
            int first_key, int keys) {
    if (!array.contiguous() && args.cache.page_size > kBlockKeys) return;
    keys = Min(keys, block.end - first_key);
    ForPages(args, block.sequence, first_key, keys, [&](int, int count, int page, int slot) {
      if (!InRange(page, args.cache.pages)) return;
      // A split page is one piece of memory, of which any head's worth will do.
      const int64_t step = array.contiguous() ? array.token_stride : args.cache.head_dim;
      const int64_t row = array.Row(block.kv_head, page, 0) + slot * step;
      for (int i = 0; i < count; ++i) rows_[count_++] = row + i * step;
    });
  }

  template <typename T>
  JK_INLINE void Prefetch(const T* data, int head_dim) {
    if (next_ < count_) PrefetchRow(data + rows_[next_++], head_dim);
  }

 private:
  int64_t rows_[kBlockKeys];
  int count_ = 0, next_ = 0;
};

}  // namespace

BlockRows RowsOf(const AttentionArgs& args, const QueryBlock& block) {
  BlockRows rows;
  rows.count = block.rows;
  for (int row = 0; row < block.rows; ++row) rows.index[row] = QueryRow(args, block, row).index;
  return rows;
}

void ReadKeys(const AttentionArgs& args, const PagedArray& array, const QueryBlock& block,
              int first_key, int keys, float missing, Matrix to) {
  const int head_dim = args.cache.head_dim;
  Lookahead lookahead(args, array, block, first_key + keys, keys);
  VisitStored(args.cache.dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(array.data);
    ForPages(args, block.sequence, first_key, keys, [&](int first, int count, int page, int slot) {
      if (!InRange(page, args.cache.pages)) return std::fill(to[first], to[first + count], missing);
      const auto* row = data + array.Row(block.kv_head, page, slot);
      for (int key = first; key < first + count; ++key, row += array.token_stride) {
        lookahead.Prefetch(data, head_dim);
        if (array.contiguous()) {
          WidenRow(row, head_dim, to[key]);
        } else {
          WidenRuns(row, array.run_stride, head_dim, to[key]);
        }
      }
    });
  });
}

void ReadValueColumns(const AttentionArgs& args, const QueryBlock& block, int first_key, int keys,
                      Matrix to) {
  const PagedArray& array = args.cache.v;
  const int head_dim = args.cache.head_dim;
  Lookahead lookahead(args, array, block, first_key + keys, keys);
  VisitStored(args.cache.dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(array.data);
    ForPages(args, block.sequence, first_key, keys, [&](int first, int count, int page, int slot) {
      for (int i = 0; i < count; ++i) lookahead.Prefetch(data, head_dim);
      if (!InRange(page, args.cache.pages)) {
        for (int d = 0; d < head_dim; ++d) std::fill_n(to[d] + first, count, 0.0f);
        return;
      }
      const auto* column = data + array.Row(block.kv_head, page, slot);
      for (int d = 0; d < head_dim; ++d, column += array.run_stride) {
        float* target = to[d] + first;
        ForVectors(count,
                   [&](int64_t i, auto n) JK_LAMBDA { Store(target + i, Load(column + i, n), n); });
      }
    });
  });
  for (int d = 0; keys % kLanes != 0 && d < head_dim; ++d) {
    std::fill_n(to[d] + keys, kLanes - keys % kLanes, 0.0f);
  }
}

RowTerms::RowTerms(const AttentionArgs& args, const QueryBlock& block)
    : args_(args), block_(block) {
  for (int i = 0; i < kBlockRows; ++i) {
    const QueryRow row(args, block, Min(i, block.rows - 1));
    begin_[i] = args.FirstKey(row.token, row.position), end_[i] = args.EndKey(row.position);
    position_[i] = row.position;
    slope_[i] = args.slopes ? args.slopes[row.head] : 0;
  }
}

void RowTerms::Adjust(int first_key, int keys, Matrix scores) const {
  const float scale = args_.scale * args_.cache.k.Scale(block_.kv_head), cap = args_.softcap;
  const bool masked = block_.NeedsMask(first_key, keys), biased = bool(args_.slopes);
  const int rows = block_.rows;
  for (int key = first_key; key < first_key + keys; ++key) {
    for (int row = 0; row < rows; row += kLanes) {
      float* at = scores[key - first_key] + row;
      Floats z = Capped(Load(at) * scale, cap);
      if (biased)
        z += Load(slope_ + row) * __builtin_convertvector(key - At(position_, row), Floats);
      Store(at, masked ? (Visible(row, key) ? z : -Infinity()) : z);
    }
  }
}

}  // namespace jk::cpu
