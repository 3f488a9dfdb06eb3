// Copies tiles of queries, keys and values from wherever they lie into shared memory.
#pragma once

#include "attention/gpu.h"
#include "gpu/row_copy.h"

namespace jk::gpu {

constexpr int Log2(int n) { return n > 1 ? 1 + Log2(n / 2) : 0; }

// Starts the copy of a block's queries, with zeros beyond its rows and the head's end.
template <int kThreads, typename T, int kRows, int kDim>
JK_DEVICE void CopyQueries(const TiledArgs& args, const QueryBlock& block, int thread,
                           SharedMatrix<T, kRows, kDim> to) {
  const int head_dim = args.cache.head_dim;
  const auto source = [&](int row) {
    return static_cast<const T*>(args.q) + int64_t{args.Locate(block, row).index} * head_dim;
  };
  if (!args.whole_query_chunks) {
#pragma unroll 1
    for (int i = thread; i < kRows * kDim; i += kThreads) {
      const int row = i / kDim, d = i % kDim;
      *to.At(row, d) = row < block.rows && d < head_dim ? source(row)[d] : T{};
    }
    return;
  }
  using Copy = RowCopy<SharedMatrix<T, kRows, kDim>, kThreads>;
  const Copy copy(thread);
  if (!copy.Active()) return;
#pragma unroll 2
  for (int pass = 0; pass < Copy::kPasses; ++pass) {
    const T* row = source(copy.Row(pass));
#pragma unroll
    for (int panel = 0; panel < Copy::kPanels; ++panel) {
      const int d = copy.Byte(panel) / int{sizeof(T)};
      const bool inside = copy.Row(pass) < block.rows && d < head_dim;
      CopyChunkAsync(copy.Target(to, pass, panel), row + d, inside ? kChunkBytes : 0);
    }
  }
}

// Reads tiles of kKeys keys for one block. Slots outside the block's keys are never read, and
// arrive as zeros. Keys on a bad page arrive as NaN, which reaches just the rows that see them.
// With kOnce, no other block is expected to read them.
template <typename T, int kDim, int kKeys, int kThreads, bool kOnce = false>
class PageReader {
 public:
  using Rows = SharedMatrix<T, kKeys, kDim>;
  using Columns = SharedMatrix<T, kDim, kKeys>;

  JK_DEVICE PageReader(const TiledArgs& args, const QueryBlock& block, int thread)
      : args_(args), block_(block), thread_(thread) {}

  // Loads the page ids of the tile at `first_key`, a multiple of 16. Call it well before the
  // copies.
  JK_DEVICE void Seek(int first_key) {
    first_key_ = first_key;
#pragma unroll
    for (int i = 0; i < kLookups; ++i) pages_[i] = Live(OwnKey(i)) ? Page(OwnKey(i)) : -1;
    if (args_.transposed_values) {
      const int key = ColumnKey();
      column_page_ = key + kRun > block_.begin && key < block_.end ? Page(key) : -1;
    }
  }

  JK_DEVICE void CopyKeys(char* to) const {
    if (!Copy(thread_).Active()) return;
    bool bad_page = false;
#pragma unroll
    for (int i = 0; i < kLookups; ++i) bad_page |= Live(OwnKey(i)) && !Exists(pages_[i]);
    if (Ballot(bad_page) == 0 && args_.whole_key_chunks) return CopyChunks(args_.cache.k, {to});
    CopyElements<true>(args_.cache.k, {to});
  }

  // As Columns if the values are transposed, else as Rows.
  JK_DEVICE void CopyValues(char* to) const {
    if (args_.transposed_values) return CopyColumns(args_.cache.v, {to});
    if (!Copy(thread_).Active()) return;
    if (args_.whole_value_chunks) return CopyChunks(args_.cache.v, {to});
    CopyElements<false>(args_.cache.v, {to});
  }

 private:
  using Copy = RowCopy<Rows, kThreads>;
  static constexpr int kRun = kChunkBytes / sizeof(T);
  static constexpr int kRunsPerColumn = kKeys / kRun, kColumnStep = kThreads / kRunsPerColumn;
  static constexpr int kMaxColumnShift = Log2(kRunsPerColumn);

  static JK_DEVICE void Start(void* to, const void* from, int bytes) {
    kOnce ? CopyReadOnceAsync(to, from, bytes) : CopyChunkAsync(to, from, bytes);
  }
  JK_DEVICE bool Live(int key) const { return key >= block_.begin && key < block_.end; }
  JK_DEVICE bool Exists(int page) const {
    return static_cast<uint32_t>(page) < Min<uint64_t>(args_.cache.pages, 1u << 31);
  }
  JK_DEVICE int Page(int key) const {
    return args_.PageOf(block_.sequence, args_.by_page_size.Quotient(key));
  }
  // The lanes of a row each look up the key of one pass, and tell the others where it lies.
  static constexpr int kLookupPasses = Min(Copy::kPasses, Copy::kLanesPerRow);
  static constexpr int kLookups = Copy::kPasses / kLookupPasses;
  JK_DEVICE int OwnKey(int lookup) const {
    return first_key_ +
           Copy(thread_).Row(lookup * kLookupPasses + unsigned(thread_) % kLookupPasses);
  }
  // Neighbouring threads take chunks that are neighbours in memory: along a page, then down it.
  JK_DEVICE int ColumnShift() const { return Min(args_.value_run_shift, kMaxColumnShift); }
  JK_DEVICE int ColumnRow() const { return (unsigned(thread_) >> ColumnShift()) % kColumnStep; }
  JK_DEVICE int ColumnKey() const {
    const unsigned low = (1u << ColumnShift()) - 1;
    return first_key_ + ((thread_ & low) | (unsigned(thread_) / kColumnStep & ~low)) * kRun;
  }
  JK_DEVICE uint32_t NaNWord() const {
    return sizeof(T) == 1 && args_.cache.dtype == DType::kFp8Fnuz ? 0x80808080u : ~0u;
  }

  JK_DEVICE const T* Source(const PagedArray& array, uint32_t page, int key) const {
    const uint32_t token = key - args_.by_page_size.Quotient(key) * args_.by_page_size.value;
    return static_cast<const T*>(array.data) + array.Row(block_.kv_head, page, token);
  }

  JK_DEVICE void CopyChunks(const PagedArray& array, Rows to) const {
    const Copy copy(thread_);
    const int64_t first = array.Element(copy.byte / int{sizeof(T)});
    const int64_t step = array.Element(Rows::kPanelWidth / sizeof(T));
    long long own[kLookups];
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      own[i] =
          Exists(pages_[i]) ? reinterpret_cast<intptr_t>(Source(array, pages_[i], OwnKey(i))) : 0;
    }
#pragma unroll
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const long long row =
          Shuffle(own[pass / kLookupPasses], (Lane() & -Copy::kLanesPerRow) + pass % kLookupPasses);
#pragma unroll
      for (int panel = 0; panel < Copy::kPanels; ++panel) {
        const bool inside = row && copy.Byte(panel) < args_.cache.head_dim * int{sizeof(T)};
        const auto* source = reinterpret_cast<const T*>(row + (first + panel * step) * sizeof(T));
        Start(copy.Target(to, pass, panel), source, inside ? kChunkBytes : 0);
      }
    }
  }

  JK_DEVICE void CopyColumns(const PagedArray& array, Columns to) const {
    const int key = ColumnKey(), first_d = ColumnRow();
    if (kColumnStep > kDim && first_d >= kDim) return;
    const int skipped = Max(block_.begin - key, 0) * sizeof(T);
    const int bytes = Exists(column_page_) ? Min(block_.end - key, kRun) * sizeof(T) : 0;
    const T* source = Source(array, column_page_, key) + first_d * array.run_stride;
    const auto target = [&](int d) {
      return to.Within(d, 0, first_d, (key - first_key_) * sizeof(T));
    };
    if (bytes > 0 && skipped > 0) {  // A window starts inside this chunk.
#pragma unroll 2
      for (int d = 0; d < kDim; d += kColumnStep) {
        Chunk chunk = {};
        if (first_d + d < args_.cache.head_dim) {
          chunk = *reinterpret_cast<const Chunk*>(source + d * array.run_stride);
        }
        *reinterpret_cast<Chunk*>(target(d)) = KeepBytes(chunk, skipped, bytes);
      }
      return;
    }
#pragma unroll 4
    for (int d = 0; d < kDim; d += kColumnStep, source += kColumnStep * array.run_stride) {
      CopyChunkAsync(target(d), source, first_d + d < args_.cache.head_dim ? bytes : 0);
    }
  }

  // Covers the same rows as CopyChunks, so that each warp may choose.
  template <bool kPoison>
  JK_DEVICE void CopyElements(const PagedArray& array, Rows to) const {
    const Copy copy(thread_);
#pragma unroll 1
    for (int i = copy.byte / kChunkBytes; i < Copy::kPasses * kDim; i += Copy::kLanesPerRow) {
      const int row = copy.Row(i / kDim), key = first_key_ + row, d = i % kDim;
      T element = {};
      if (Live(key) && d < args_.cache.head_dim) {
        if (const int page = Page(key); Exists(page)) {
          element = Source(array, page, key)[array.Element(d)];
        } else if (kPoison) {
          const uint32_t nan = NaNWord();
          __builtin_memcpy(&element, &nan, sizeof(T));
        }
      }
      *to.At(row, d) = element;
    }
  }

  const TiledArgs& args_;
  const QueryBlock& block_;
  const int thread_;
  int first_key_ = 0, pages_[kLookups], column_page_ = -1;
};

}  // namespace jk::gpu
