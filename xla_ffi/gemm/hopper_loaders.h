// The warpgroups that feed gemm/hopper.h. Each keeps a ring of one factor's tiles filled.
#pragma once

#include "gemm/job.h"
#include "gpu/pipeline_hopper.h"

#if defined(JK_HOPPER_HOST)

namespace jk::gpu::hopper {

inline constexpr int kStep = kBoxColumns;  // terms of the sums

// A factor that gives a block kSize of its rows or columns, kDepth terms to a slot of its ring.
template <int kSize_, bool kTransposed_, int kDepth_, int kSlots_, int kThreads_>
struct Slots {
  static constexpr int kSize = kSize_, kDepth = kDepth_, kSlots = kSlots_, kThreads = kThreads_;
  static constexpr bool kTransposed = kTransposed_;
  static constexpr int kLines = kTransposed ? kDepth : kSize, kSlotBytes = 2 * kSize * kDepth;
  using Shared = SharedMatrix<BFloat16, kLines, kTransposed ? kSize : kDepth>;
};

// Whether a dense factor suits these kernels, which number its chunks with 32 bits.
inline bool Suits(const Factor& factor, DType dtype) {
  return factor.aligned && factor.dense.dtype == dtype && dtype != DType::kFloat32 &&
         int64_t{factor.lines} * (factor.width / 8) < UINT32_MAX;
}

// How a loader reaches its factor: through the copy engine if `is_mapped`.
struct Source {
  CUtensorMap map;
  bool is_mapped;
};

// 16-bit values. The copy engine takes lines that lie in order, and threads gather the others.
// kJoined slots share a place in the ring, and each brings its own arrivals.
template <int kSize, bool kTransposed, int kSlots, int kThreads, int kJoined = 1>
struct Dense : Slots<kSize, kTransposed, kStep, kSlots, kThreads> {
  using Base = Slots<kSize, kTransposed, kStep, kSlots, kThreads>;
  static constexpr bool kCopiesAsync = true;

  // A box that passes the end of a transposed window would add other lines to the sums.
  static Source Describe(const Factor& from, bool has_whole_steps) {
    if (!from.order.IsPlain() || from.half % 8 || (kTransposed && !has_whole_steps)) return {};
    const cuuint64_t width = from.width, lines = from.lines, bytes = 2 * width;
    if (!from.half) {
      return {MapAxes(from.dense.data, {width, lines, 1, 1}, {bytes, bytes, bytes},
                      {kStep, Base::kLines, 1, 1}),
              true};
    }
    return {MapAxes(from.dense.data, {width, 8, 2, (lines - from.half) / 8},
                    {bytes, bytes * from.half, bytes * 8}, {kStep, 8, 2, kSize / 16}),
            true};
  }

#if defined(JK_HOPPER_DEVICE)
  // for_tiles(load) calls load(window, terms) for each of the block's tiles.
  template <typename ForTiles>
  JK_DEVICE static void Run(const Factor& from, const Source& source, int thread, char* slots,
                            Ring<kSlots / kJoined>& ring, ForTiles for_tiles) {
    unsigned use = 0;
    if (source.is_mapped) {
      if (thread >= kWarpSize) return;
      return for_tiles([&](Window window, int terms) {
        for (int term = 0; thread == 0 && term < terms; term += kStep) {
          Barrier& filled = ring.WaitForRoom(use / kJoined);
          StartBoxes(from, source.map, window, term, Slot(slots, use++), filled);
          filled.Arrive();
        }
        SyncWarp();
      });
    }
    // A warp takes kWarpLines lines. Each lane looks up a few, and eight lanes copy one together.
    constexpr int kWarpLines = Base::kLines * kWarpSize / kThreads;
    constexpr int kLookups = CeilDiv(kWarpLines, kWarpSize),
                  kPanels = kTransposed ? kSize / kStep : 1;
    constexpr uint32_t kNone = UINT32_MAX;
    const int first_line = thread / kWarpSize * kWarpLines, chunks = from.width / 8;
    const Chunk* values = static_cast<const Chunk*>(from.dense.data);
    for_tiles([&](Window window, int terms) {
      uint32_t starts[kLookups];
      const auto look_up = [&](int first) {
#pragma unroll
        for (int i = 0; i < kLookups; ++i) {
          const int32_t line = from.Line(window, first + first_line + i * kWarpSize + Lane());
          starts[i] = line == kNoLine ? kNone : uint32_t(line) * chunks;
        }
      };
      look_up(0);
#pragma unroll 1
      for (int term = 0; term < terms; term += kStep, ++use) {
        const typename Base::Shared to{Slot(slots, use).data + first_line * 2 * kStep};
        const int first = (window.first_column + (kTransposed ? 0 : term)) / 8 + Lane() % 8;
        const Chunk* columns = values + (first < chunks ? first : 0);
        Barrier& filled = ring.WaitForRoom(use / kJoined);
#pragma unroll
        for (int line = 0; line < kWarpLines; line += 4) {
          const uint32_t start = Shuffle(starts[line / kWarpSize], line % kWarpSize + Lane() / 8);
          const bool has_line = start != kNone;
          const Chunk* own = columns + (kTransposed && !has_line ? 0 : start);
#pragma unroll
          for (int panel = 0; panel < kPanels; ++panel) {
            // What a slot holds for results outside the tile does not matter, but terms must be 0.
            const bool has_column = first + panel * 8 < chunks;
            if (!(kTransposed ? has_column : has_line)) continue;
            CopyChunkAsync(to.Within(line, panel * 2 * kStep, Lane() / 8, Lane() % 8 * kChunkBytes),
                           own + panel * 8,
                           (kTransposed ? has_line : has_column) ? kChunkBytes : 0);
          }
        }
        filled.ArriveWithCopies();
        if (kTransposed) look_up(term + kStep);
      }
    });
    CommitCopies(), WaitForCopies<0>();
  }

  JK_DEVICE static typename Base::Shared Slot(char* slots, unsigned use) {
    return {slots + use % kSlots * Base::kSlotBytes};
  }

  // One thread fills a slot.
  JK_DEVICE static void StartBoxes(const Factor& from, const CUtensorMap& map, Window window,
                                   int term, typename Base::Shared to, Barrier& filled) {
    filled.Expect(Base::kSlotBytes);
    if constexpr (kTransposed) {
#pragma unroll
      for (int column = 0; column < kSize; column += kStep) {
        CopyBox(to.At(0, column), map, window.first_column + column, window.first_line + term, 0, 0,
                filled);
      }
    } else {
      CopyBox(to.data, map, window.first_column + term, from.half ? 0 : window.first_line, 0,
              from.half ? window.first_line / 8 : 0, filled);
    }
  }
#endif
};

// A thread decodes whole runs, four to a line, and reads them a slot ahead. Outside the window it
// repeats the last line or run, which meets zeros or gives results that are dropped.
struct TransposedQuantized : Slots<4 * kRun, true, 4 * kRun, 4, kGroupThreads> {
  static constexpr int kPassLines = kThreads / 4, kPasses = kLines / kPassLines;
  static constexpr bool kCopiesAsync = false;

  static Source Describe(const Factor&, bool) { return {}; }

#if defined(JK_HOPPER_DEVICE)
  template <typename ForTiles>
  JK_DEVICE static void Run(const Factor& from, const Source&, int thread, char* slots,
                            Ring<kSlots>& ring, ForTiles for_tiles) {
    // Eight neighbours have two runs of four lines, which lie in different banks.
    const int quarter = thread & 1 | thread >> 2 & 2, own = thread >> 1 & 3 | thread >> 4 << 2;
    const QuantizedMatrix& matrix = from.quantized;
    unsigned use = 0;
    for_tiles([&](Window window, int terms) {
      if (terms == 0) return;
      VisitFormatOnDevice(matrix.qtype, [&](auto format) {
        using F = decltype(format);
        const uint32_t run = Min<uint32_t>(window.first_column / kRun + quarter, matrix.runs - 1);
        StoredRun<F> next[kPasses], runs[kPasses];
        const auto read = [&](int term) {
#pragma unroll
          for (int pass = 0; pass < kPasses; ++pass) {
            const int line = from.NearestOffset(window, term + pass * kPassLines + own);
            next[pass].Read(matrix, window.first_line + line, run);
          }
        };
        read(0);
#pragma unroll 1
        for (int term = 0; term < terms; term += kDepth, ++use) {
#pragma unroll
          for (int pass = 0; pass < kPasses; ++pass) runs[pass] = next[pass];
          if (term + kDepth < terms) read(term + kDepth);
          Barrier& filled = ring.WaitForRoom(use);
          const Shared to{slots + use % kSlots * kSlotBytes};
#pragma unroll
          for (int i = 0; i < 4 * kPasses; ++i) {
            char* chunk =
                to.Within(i / 4 * kPassLines, i % 4 * kChunkBytes, own, quarter * 2 * kRun);
            StorePacked(reinterpret_cast<BFloat16*>(chunk), DecodeChunk(runs[i / 4], i % 4));
          }
          FenceShared();
          filled.Arrive();
        }
      });
    });
  }
#endif
};

}  // namespace jk::gpu::hopper

#endif  // JK_HOPPER_HOST
