#include "attention/cpu_tiles.h"

#include <algorithm>
#include <cmath>

namespace jk::cpu {
namespace {

// Twelve accumulators, three operands and a broadcast fill AVX2's sixteen registers.
constexpr int kPatchRows = 4, kPatchVectors = 3;

template <int kRows, int kVectors>
void MultiplyPatch(Matrix c, Strided a, Matrix b, int k, bool accumulate) {
  Floats sums[kRows * kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = accumulate ? Load(c[i / kVectors] + i % kVectors * kLanes) : Floats{};
  }
  for (; k > 0; --k, a.data += a.column_stride, b.data += b.stride) {
    Floats right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = Load(b.data + v * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] += a.data[i / kVectors * a.row_stride] * right[i % kVectors];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i)
    Store(c[i / kVectors] + i % kVectors * kLanes, sums[i]);
}

using Patch = void (*)(Matrix, Strided, Matrix, int, bool);

template <int kRows>
constexpr Patch kPatchesOfHeight[] = {MultiplyPatch<kRows, 1>, MultiplyPatch<kRows, 2>,
                                      MultiplyPatch<kRows, 3>};
constexpr const Patch* kPatches[] = {kPatchesOfHeight<1>, kPatchesOfHeight<2>, kPatchesOfHeight<3>,
                                     kPatchesOfHeight<4>};

template <typename Visitor>
void VisitStored(DType dtype, Visitor visit) {
  if (dtype == DType::kFp8) return visit(Fp8{});
  if (dtype == DType::kFp8Fnuz) return visit(Fp8Fnuz{});
  VisitFloat(dtype, visit);
}

// Writes whole vectors, padded with zeros.
template <typename T>
JK_INLINE void Widen(const T* from, int count, float* to) {
  ForVectors(count, [&](int64_t i, auto n) JK_LAMBDA { Store(to + i, Load(from + i, n)); });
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
    Widen(joined, kStep, to + d);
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
    if (next_ == count_) return;
    const T* row = data + rows_[next_++];
    for (int d = 0; d < head_dim; d += 64 / sizeof(T)) __builtin_prefetch(row + d, 0, 2);
  }

 private:
  int64_t rows_[kBlockKeys];
  int count_ = 0, next_ = 0;
};

}  // namespace

void Multiply(Matrix c, Strided a, Matrix b, int m, int n, int k, bool accumulate) {
  for (int left = CeilDiv(n, kLanes), column = 0; left > 0;) {
    const int vectors = left == kPatchVectors + 1 ? 2 : Min(left, kPatchVectors);
    for (int row = 0; row < m; row += kPatchRows) {
      kPatches[Min(m - row, kPatchRows) - 1][vectors - 1](
          {c[row] + column, c.stride}, {a.data + row * a.row_stride, a.row_stride, a.column_stride},
          {b.data + column, b.stride}, k, accumulate);
    }
    left -= vectors, column += vectors * kLanes;
  }
}

void MultiplyTransposed(Matrix c, Matrix a, Matrix b, int m, int n, int k, bool accumulate) {
  for (int column = 0; column < n; column += kLanes) {
    for (int row = 0; row < m; ++row) {
      Floats sums[kLanes] = {};
      for (int i = 0; i < k; i += kLanes) {
        const Floats left = Load(a[row] + i);
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) sums[j] += left * Load(b[column + j] + i);
      }
      Store(c[row] + column, SumEach(sums) + (accumulate ? Load(c[row] + column) : Floats{}));
    }
  }
}

void ReadRow(const AttentionArgs& args, const void* array, int64_t index, float* to) {
  const int head_dim = args.cache.head_dim;
  VisitFloat(args.dtype, [&](auto type) {
    Widen(static_cast<const decltype(type)*>(array) + index * head_dim, head_dim, to);
  });
}

void WriteRow(const AttentionArgs& args, void* array, int64_t index, const float* from,
              float factor) {
  const int head_dim = args.cache.head_dim;
  VisitFloat(args.dtype, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(array) + index * head_dim;
    ForVectors(head_dim,
               [&](int64_t i, auto n) JK_LAMBDA { Store(to + i, Load(from + i) * factor, n); });
  });
}

void ReadTransposed(const AttentionArgs& args, const QueryBlock& block, const void* array,
                    float* spare_row, Matrix to) {
  const int head_dim = args.cache.head_dim;
  if (block.rows % kLanes != 0) std::fill(to[0], to[head_dim], 0.0f);
  for (int row = 0; row < block.rows; ++row) {
    ReadRow(args, array, QueryRow(args, block, row).index, spare_row);
    for (int d = 0; d < head_dim; ++d) to[d][row] = spare_row[d];
  }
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
          Widen(row, head_dim, to[key]);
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

void FinishRow(const AttentionArgs& args, int64_t index, float* values, float peak, float total) {
  const int head = index % args.heads;
  args.lse[index] = total == 0 ? -Infinity() : peak + std::log(total);
  float factor = 0;
  if (total == 0) {
    std::fill_n(values, PaddedDim(args.cache.head_dim), 0.0f);
  } else {
    if (args.sinks) total += std::exp(args.sinks[head] - peak);
    factor = args.cache.v.Scale(head / args.group) / total;
  }
  WriteRow(args, args.out, index, values, factor);
}

BlockAttention::BlockAttention(const AttentionArgs& args, const QueryBlock& block, Arena& arena)
    : q(arena.Take(PaddedDim(args.cache.head_dim), kBlockRows)),
      out(arena.Take(PaddedDim(args.cache.head_dim), kBlockRows)),
      tile(arena.Take(kBlockKeys, PaddedDim(args.cache.head_dim))),
      scores(arena.Take(kBlockKeys, kBlockRows)),
      args_(args),
      block_(block) {
  std::fill_n(peak_, kBlockRows, -Infinity());
  std::fill_n(total_, kBlockRows, block.bad ? NaN() : 0);
  std::fill(out[0], out[tile.stride], 0.0f);
  ReadTransposed(args, block, args.q, tile.data, q);
}

void BlockAttention::Absorb(int keys) {
  const Matrix z = scores, sums = out;  // Copies, which the stores below cannot alias.
  const int head_dim = args_.cache.head_dim;
  for (int row = 0; row < block_.rows; row += kLanes) {
    const Floats old_peak = Load(peak_ + row);
    Floats peak = old_peak, total = {};
    for (int key = 0; key < keys; ++key) peak = Larger(Load(z[key] + row), peak);
    const Floats base = Base(peak), decay = Exp(old_peak - base);
    for (int key = 0; key < keys; ++key) {
      const Floats weights = Exp(Load(z[key] + row) - base);
      Store(z[key] + row, weights);
      total += weights;
    }
    Store(peak_ + row, peak);
    Store(total_ + row, Load(total_ + row) * decay + total);
    for (int d = 0; d < head_dim; ++d) Store(sums[d] + row, Load(sums[d] + row) * decay);
  }
}

void BlockAttention::Finish() {
  for (int row = 0; row < block_.rows; ++row) {
    for (int d = 0; d < tile.stride; ++d) tile.data[d] = out[d][row];
    FinishRow(args_, QueryRow(args_, block_, row).index, tile.data, peak_[row], total_[row]);
  }
}

RowTerms::RowTerms(const AttentionArgs& args, const QueryBlock& block)
    : args_(args), block_(block) {
  for (int i = 0; i < kBlockRows; ++i) {
    const QueryRow row(args, block, Min(i, block.rows - 1));
    begin_[i] = args.FirstKey(row.position), end_[i] = args.EndKey(row.position);
    position_[i] = row.position;
    segment_[i] = args.segments ? args.segments[row.token] : 0;
    slope_[i] = args.slopes ? args.slopes[row.head] : 0;
  }
}

bool RowTerms::SeesAny(int first_key, int keys) const {
  if (!args_.segments) return true;
  const auto [lowest, highest] = std::minmax_element(segment_, segment_ + kBlockRows);
  const int32_t* ids = args_.segments + block_.first_token + first_key;
  return std::any_of(ids, ids + keys,
                     [low = *lowest, high = *highest](int id) { return low <= id && id <= high; });
}

void RowTerms::Adjust(int first_key, int keys, Matrix scores) const {
  const float scale = args_.scale * args_.cache.k.Scale(block_.kv_head), cap = args_.softcap;
  const bool masked = NeedsMask(first_key, keys), biased = bool(args_.slopes);
  const int rows = block_.rows;
  for (int key = first_key; key < first_key + keys; ++key) {
    for (int row = 0; row < rows; row += kLanes) {
      float* at = scores[key - first_key] + row;
      Floats z = Load(at) * scale;
      if (cap > 0) z = cap * Tanh(z * (1 / cap));
      if (biased)
        z += Load(slope_ + row) * __builtin_convertvector(key - At(position_, row), Floats);
      Store(at, masked ? (Visible(row, key) ? z : -Infinity()) : z);
    }
  }
}

}  // namespace jk::cpu
