// The main loop of gemm/job.h on any GPU's matrix units. A block takes one tile, and all of its
// threads fetch and multiply.
#pragma once

#include "gemm/output.h"
#include "gpu/shared_matrix.h"

namespace jk::gpu::portable {

// A block's tile is kRows x kColumns, which its warps share as a grid. A step is kStepBytes deep.
template <int kRows_, int kColumns_, int kStepBytes_, int kWarpsDown_, int kWarpsAcross_>
struct Shape {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kStepBytes = kStepBytes_;
  static constexpr int kWarpsDown = kWarpsDown_, kWarpsAcross = kWarpsAcross_;
  static constexpr int kWarps = kWarpsDown * kWarpsAcross, kThreads = kWarps * kWarpSize;
};

// A loader brings kLines lines of a factor, kColumns wide, to shared memory. Point() chooses the
// lines, Start() sends for them, and Finish() completes what is not a plain copy. Whatever lies
// outside the window arrives as zeros.
template <typename T, int kLines, int kColumns, int kThreads>
class Dense {
  static constexpr int kChunk = kChunkBytes / sizeof(T), kLineChunks = kColumns / kChunk;
  static constexpr int kPassLines = kThreads / kLineChunks, kPasses = kLines / kPassLines;
  static_assert(kPasses * kPassLines == kLines);

  JK_DEVICE static int Line(int pass) { return pass * kPassLines + threadIdx.x / kLineChunks; }

  int32_t lines_[kPasses];

 public:
  using Shared = SharedMatrix<T, kLines, kColumns>;
  static constexpr int kMostStages = 4;

  JK_DEVICE void Point(const Factor& from, Window window, int first) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) lines_[pass] = from.Line(window, first + Line(pass));
  }

  JK_DEVICE void Start(const Factor& from, int32_t first_column, Shared to) const {
    const int own = threadIdx.x % kLineChunks * kChunk, column = first_column + own;
    const auto count = [&](int line) { return line == kNoLine ? 0 : from.width - column; };
    const auto first = [&](int line) {
      return count(line) > 0 ? int64_t{line} * from.width + column : 0;
    };
    if (from.aligned && from.dense.dtype == kDTypeOf<T>) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        CopyChunkAsync(to.At(Line(pass), own),
                       static_cast<const T*>(from.dense.data) + first(lines_[pass]),
                       count(lines_[pass]) > 0 ? kChunkBytes : 0);
      }
      return;
    }
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      int line = lines_[0];
#pragma unroll
      for (int i = 1; i < kPasses; ++i) line = i == pass ? lines_[i] : line;
      Store(to.At(Line(pass), own),
            ReadSome<kChunk>(from.dense, first(line), count(line), from.aligned));
    }
  }

  JK_DEVICE void Finish(const Factor&, Shared) const {}
};

// A thread holds one run, of any format, in registers from Start() until Finish() decodes it.
template <typename T, int kLines, int kColumns, int kThreads>
class Quantized {
  static constexpr int kLineRuns = kColumns / kRun;
  static_assert(std::is_same_v<T, BFloat16> && kLines * kLineRuns <= kThreads);

  JK_DEVICE static int Line() { return threadIdx.x / kLineRuns; }

  int32_t line_;
  bool inside_;
  uint32_t low_[8], high_[2], shared_, factors_;

 public:
  using Shared = SharedMatrix<T, kLines, kColumns>;
  static constexpr int kMostStages = 2;

  JK_DEVICE void Point(const Factor& from, Window window, int first) {
    line_ = Line() < kLines ? from.Line(window, first + Line()) : kNoLine;
  }

  JK_DEVICE void Start(const Factor& from, int32_t first_column, Shared) {
    const int run = first_column / kRun + threadIdx.x % kLineRuns;
    inside_ = line_ != kNoLine && run < from.quantized.runs;
    if (!inside_) return;
    VisitFormatOnDevice(from.quantized.qtype, [&](auto format) {
      using F = decltype(format);
      StoredRun<F> stored;
      stored.Read(from.quantized, line_, run);
#pragma unroll
      for (int i = 0; i < F::kLowBits; ++i) low_[i] = stored.low.words[i];
#pragma unroll
      for (int i = 0; i < F::kHighBits; ++i) high_[i] = stored.high.words[i];
      shared_ = stored.header.shared, factors_ = stored.header.factors;
    });
  }

  JK_DEVICE void Finish(const Factor& from, Shared to) const {
    if (Line() >= kLines) return;
    Packed<T, 8> chunks[kRun / 8] = {};
    if (inside_) {
      VisitFormatOnDevice(from.quantized.qtype, [&](auto format) {
        using F = decltype(format);
        StoredRun<F> stored;
#pragma unroll
        for (int i = 0; i < F::kLowBits; ++i) stored.low.words[i] = low_[i];
#pragma unroll
        for (int i = 0; i < F::kHighBits; ++i) stored.high.words[i] = high_[i];
        stored.header = {shared_, factors_};
#pragma unroll
        for (int i = 0; i < kRun / 8; ++i) chunks[i] = DecodeChunk(stored, i);
      });
    }
#pragma unroll
    for (int i = 0; i < kRun / 8; ++i) {
      StorePacked(to.At(Line(), threadIdx.x % kLineRuns * kRun + 8 * i), chunks[i]);
    }
  }
};

// A factor that gives a block kSize of its rows or columns.
template <template <typename, int, int, int> typename Loader, typename T, typename S, int kSize,
          bool kTransposed>
struct Operand {
  static constexpr int kDepth = S::kStepBytes / sizeof(T);
  using Own = Loader<T, kTransposed ? kDepth : kSize, kTransposed ? kSize : kDepth, S::kThreads>;
  using Shared = typename Own::Shared;
  Own loader;

  JK_DEVICE void Start(const Factor& from, Window window, int step, char* stage) {
    if (kTransposed || step == 0) loader.Point(from, window, step * kDepth);
    loader.Start(from, kTransposed ? window.first_column : step * kDepth, {stage});
  }

  template <Side kSide>
  JK_DEVICE static Tile<T> Load(char* stage, int result, int term) {
    if constexpr (kTransposed)
      return Shared{stage}.template Load<Side::kRightTransposed>(term, result);
    else
      return Shared{stage}.template Load<kSide>(result, term);
  }
};

enum class Transposed { kNeither, kAcross, kBoth };

template <typename T_, typename S, template <typename, int, int, int> typename Weights,
          Transposed kTransposed>
struct Loop : S {
  using T = T_;
  using A = Operand<Dense, T, S, S::kRows, kTransposed == Transposed::kBoth>;
  using B = Operand<Weights, T, S, S::kColumns, kTransposed != Transposed::kNeither>;
  static constexpr int kStageBytes = A::Shared::kBytes + B::Shared::kBytes;
  static constexpr int kStages = Min(B::Own::kMostStages, kPortableSharedBytes / kStageBytes);
  static constexpr int kDown = S::kRows / S::kWarpsDown / kTile;
  static constexpr int kAcross = S::kColumns / S::kWarpsAcross / kTile;
  static_assert(kStages >= 2 && S::kWarps * sizeof(Staging) <= kStages * kStageBytes);

  JK_DEVICE static void Add(Accumulator (&sums)[kDown][kAcross], char* stage, int row, int column) {
    [[maybe_unused]] constexpr int kUnrolled = sizeof(T) == 2 ? 4 : 1;
#pragma unroll kUnrolled
    for (int term = 0; term < A::kDepth; term += kTile) {
      Tile<T> right[kAcross];
#pragma unroll
      for (int c = 0; c < kAcross; ++c) {
        right[c] =
            B::template Load<Side::kRight>(stage + A::Shared::kBytes, column + c * kTile, term);
      }
#pragma unroll
      for (int r = 0; r < kDown; ++r) {
        const Tile<T> left = A::template Load<Side::kLeft>(stage, row + r * kTile, term);
#pragma unroll
        for (int c = 0; c < kAcross; ++c) Mma(sums[r][c], left, right[c]);
      }
    }
  }
};

template <typename L, typename Job>
__global__ void __launch_bounds__(L::kThreads, sizeof(typename L::T) == 2 ? 2 : 1)
    GemmKernel(const Job job) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  Cursor cursor;
  ResultTile tile;
  if (!job.Find(blockIdx.x, cursor, tile) || tile.rows == 0) return;
  char* const shared = DynamicShared<char>();
  const int warp = threadIdx.x / kWarpSize, steps = CeilDiv(tile.terms, L::A::kDepth);
  const int row = warp / L::kWarpsAcross * L::kDown * kTile;
  const int column = warp % L::kWarpsAcross * L::kAcross * kTile;
  typename L::A a;
  typename L::B b;
  Accumulator sums[L::kDown][L::kAcross] = {};

  // While step `next` is fetched, the one kStages - 1 before it is multiplied.
#pragma unroll 1
  for (int next = 0; next < steps + L::kStages - 1; ++next) {
    const int step = next - (L::kStages - 1);
    char *left = shared + next % L::kStages * L::kStageBytes, *right = left + L::A::Shared::kBytes;
    if (step >= 0) {
      WaitForCopies<L::kStages - 2>();
      __syncthreads();
    }
    if (next < steps) {
      b.Start(job.across, job.Across(tile), next, right);
      a.Start(job.down, job.Down(tile), next, left);
    }
    CommitCopies();
    if (step >= 0 && row < tile.rows)
      L::Add(sums, shared + step % L::kStages * L::kStageBytes, row, column);
    if (next < steps) b.loader.Finish(job.across, {right});
  }
  __syncthreads();
  job.template Finish<false>(tile, sums, row, column, DynamicShared<Staging>()[warp]);
}

template <typename L, typename Job>
void Run(const Device& device, Job job) {
  const unsigned tiles = job.SetTile(L::kRows, L::kColumns);
  LaunchEarly(GemmKernel<L, Job>, {tiles, L::kThreads, L::kStages * L::kStageBytes}, device, job);
}

}  // namespace jk::gpu::portable
