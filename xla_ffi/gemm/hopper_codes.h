// A ring of quantised weights in shared memory, as they are stored: how it is filled and decoded.
//
// A slot holds 128 bytes of the codes of each of 128 lines, which the copy engine brings. After
// them come each line's extras: the aligned chunks that cover its headers and its high bits.
#pragma once

#include "gemm/hopper_loaders.h"

#if defined(JK_HOPPER_HOST)

namespace jk::gpu::hopper {

// The four lanes that share a line each work out the scales of one run.
inline constexpr int kQuadRuns = 4, kQuadTerms = kQuadRuns * kRun;

// A place in a ring whose length is not a constant.
struct SlotCursor {
  int index = 0, phase = 0;

  JK_DEVICE void Advance(int slots) {
    if (++index == slots) index = 0, phase ^= 1;
  }
};

// A plane with an item for each 2^shift runs.
struct ExtraPlane {
  const uint8_t* data;
  uint32_t pitch, item_bytes;
  int shift;

  JK_INLINE uint32_t Offset(int run) const { return (run >> shift) * item_bytes; }

  // The most room that a line needs for the runs of a slot.
  int CoverBytes(int runs) const {
    const uint32_t span = Max(Offset(runs), item_bytes), steps = pitch | span | kChunkBytes;
    return span ? CeilDiv(span + kChunkBytes - (steps & -steps), kChunkBytes) * kChunkBytes : 0;
  }

  // Runs `first` to `last` of a line, by two threads, of which this is number `own`.
  JK_DEVICE void Copy(char* to, uint32_t line, int first, int last, int own) const {
    const uint64_t start = uint64_t{line} * pitch + Offset(first);
    const int bytes = start % kChunkBytes + Offset(last) - Offset(first) + item_bytes;
    const uint8_t* from = data + start / kChunkBytes * kChunkBytes;
#pragma unroll 1
    for (int i = own * kChunkBytes; i < bytes; i += 2 * kChunkBytes) {
      CopyChunkAsync(to + i, from + i, Min(bytes - i, kChunkBytes));
    }
  }
};

struct Codes {
  static constexpr int kLines = 128, kLineBytes = 128, kMaxSlots = 4, kThreads = 64;
  using Boxes = Dense<kLines, false, kMaxSlots, kThreads>;  // of pairs of bytes

  CUtensorMap map;
  ExtraPlane headers, high;
  int runs, slot_runs, run_bytes;
  int header_bytes, extra_bytes;  // of a line
  int slots, slot_bytes;

  Codes(const Factor& weight, int room) : runs(weight.quantized.runs) {
    const QuantizedMatrix& matrix = weight.quantized;
    VisitFormat(matrix.qtype, [&](auto format) {
      using F = decltype(format);
      const int shift = F::kBlockRuns == 1 ? matrix.scale_shift : 3;
      headers = {matrix.scales, uint32_t(runs >> shift) * F::kHeaderBytes, F::kHeaderBytes, shift};
      high = {matrix.high_bits, uint32_t(runs) * F::kHighBytes, F::kHighBytes, 0};
      run_bytes = F::kLowBytes, slot_runs = kLineBytes / run_bytes;
    });
    Factor pairs = weight;
    pairs.dense.data = matrix.codes, pairs.width = runs * run_bytes / 2;
    map = Boxes::Describe(pairs, true).map;
    header_bytes = headers.CoverBytes(slot_runs);
    extra_bytes = header_bytes + high.CoverBytes(slot_runs);
    slot_bytes = kLines * (kLineBytes + extra_bytes), slots = Min(room / slot_bytes, kMaxSlots);
  }

#if defined(JK_HOPPER_DEVICE)
  // One tile's slots. It has at least one, if only an empty one.
  JK_DEVICE void Fetch(const Factor& weight, Window window, int first_term, int terms, int thread,
                       char* room, Ring<kMaxSlots>& ring, SlotCursor& slot) const {
    constexpr int kPassLines = kThreads / 2, kPasses = kLines / kPassLines;
    uint32_t lines[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      lines[i] = window.first_line + weight.NearestOffset(window, i * kPassLines + thread / 2);
    }
    int run = first_term / kRun;
    const int end = run + terms / kRun;
#pragma unroll 1
    do {
      char* to = room + slot.index * slot_bytes;
      Barrier& filled = ring.filled[slot.index];
      ring.drained[slot.index].Wait(slot.phase ^ 1);
      if (run < end) {
        if (thread == 0) Boxes::StartBoxes(weight, map, window, run * run_bytes / 2, {to}, filled);
        to += kLines * kLineBytes + thread / 2 * extra_bytes;
        const int last = Min(run + slot_runs, runs) - 1;
#pragma unroll
        for (int i = 0; i < kPasses; ++i, to += kPassLines * extra_bytes) {
          headers.Copy(to, lines[i], run, last, thread % 2);
          if (high.item_bytes) high.Copy(to + header_bytes, lines[i], run, last, thread % 2);
        }
      }
      filled.ArriveWithCopies();
      slot.Advance(slots);
    } while ((run += slot_runs) < end);
  }
#endif
};

template <typename F>
inline constexpr int kSlotRuns = Codes::kLineBytes / F::kLowBytes;

#if defined(JK_HOPPER_DEVICE)

// A lane's part of its warp's 16 lines. Of each 16 terms, the instruction wants from lane q of four
// the terms 2q, 2q + 1, 2q + 8 and 2q + 9. Their codes are gathered into one word, where those of
// the first four terms would be, and decoded as such.
template <typename F>
class CodeReader {
  // These are as quick to decode by pairs, which saves joining them.
  static constexpr bool kByPairs = PairedCodes<F>::kAreNibbles || F::kLowBits == 8;

  const Codes& codes_;
  uint32_t line_;              // the first of the lane's two in the tile; the other is 8 further on
  uint32_t lines_[kLaneRows];  // in the matrix
  uint32_t low_;               // the shared address of its first codes
  const uint8_t *headers_[kLaneRows], *high_[kLaneRows];  // where run 0 would be
  GroupDecoder<F> decoders_[kLaneRows][F::kRunGroups];

  JK_DEVICE static uint32_t TwoBytes(const void* from) {
    return *static_cast<const uint16_t*>(from);
  }
  // In a plane of one or two bits, terms that are 8 apart share a byte.
  JK_DEVICE static uint32_t Spread(uint32_t bytes) {
    return PermuteBytes(bytes, bytes >> 2, 0x5410);
  }

  JK_DEVICE uint32_t HeaderOffset(int run) const {
    return F::kHeader == Header::kFloat ? codes_.headers.Offset(run)
                                        : uint32_t(run) / F::kBlockRuns * F::kHeaderBytes;
  }

  // Run `first + own`, where `first` starts a group of four. If kByPairs, only one pair of each
  // word.
  JK_DEVICE StoredRun<F> Gather(int row, uint32_t first, int own, int pair) const {
    const auto low = [&](int byte) {
      const int at = own * F::kLowBytes + byte;
      const uint32_t swizzled =
          low_ ^ first % kSlotRuns<F> * F::kLowBytes ^ at / kChunkBytes * kChunkBytes;
      return TwoBytes(FromSharedAddress(swizzled + row * 8 * Codes::kLineBytes + at % kChunkBytes));
    };
    StoredRun<F> run;
#pragma unroll
    for (int word = 0; word < F::kLowBits; word += 4) {
      run.low.words[word] = kByPairs ? low(4 * word + 8 * pair)
                            : F::kLowBits == 2
                                ? Spread(low(0))
                                : PermuteBytes(low(4 * word), low(4 * word + 8), 0x5410);
    }
    if constexpr (F::kHighBits > 0) {
      const uint32_t bytes = TwoBytes(high_[row] + (first + own) * F::kHighBytes);
      run.high.words[0] = Spread(F::kHighBits == 1 ? bytes >> Lane() % 4 / 2 : bytes);
    }
    return run;
  }

 public:
  JK_DEVICE CodeReader(const Codes& codes, const Factor& weight, Window window, int first_line)
      : codes_(codes), line_(first_line + TileRow(0)) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      lines_[row] = window.first_line + weight.NearestOffset(window, line_ + 8 * row);
    }
  }

  // Turns to the slot that starts at `run`.
  JK_DEVICE void Open(const char* slot, int run) {
    low_ =
        SharedAddress(slot) + line_ * Codes::kLineBytes + line_ % 8 * kChunkBytes + Lane() % 4 * 2;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const uint8_t* extras = reinterpret_cast<const uint8_t*>(slot) +
                              Codes::kLines * Codes::kLineBytes +
                              (line_ + 8 * row) * codes_.extra_bytes;
      const auto origin = [&](const ExtraPlane& plane, int offset) {
        return int((lines_[row] * plane.pitch + offset) % kChunkBytes) - offset;
      };
      headers_[row] = extras + origin(codes_.headers, HeaderOffset(run));
      high_[row] = extras + (codes_.header_bytes + origin(codes_.high, run * F::kHighBytes) +
                             Lane() % (F::kHighBits == 1 ? 2 : 4) * 2);
    }
  }

  // For four runs. Past the line's end it repeats the last, which meets zeros.
  JK_DEVICE void ReadScales(int first) {
    const uint32_t run = Min(first + Lane() % kQuadRuns, codes_.runs - 1);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      RunHeader<F> header;
      header.ReadAt(headers_[row] + HeaderOffset(run), run);
#pragma unroll
      for (int group = 0; group < F::kRunGroups; ++group) {
        decoders_[row][group] = GroupDecoder<F>(header.Scale(group));
      }
    }
  }

  // The first two of those runs, or the last two.
  JK_DEVICE void Decode(Tile<BFloat16> (&tiles)[kStep / kTile], int first, int step) const {
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      const int own = 2 * step + i / kLaneRows, row = i % kLaneRows;
      const StoredRun<F> run = Gather(row, first, own, 0), second = Gather(row, first, own, 1);
      GroupDecoder<F> decode;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half < F::kRunGroups) decode = decoders_[row][half].FromLaneOfFour(own);
        const Packed<BFloat16, 4> values = decode(run, 4 * half);
        Tile<BFloat16>& tile = tiles[own % 2 * 2 + half];
        tile.pairs[row] = values.words[0];
        tile.pairs[row + kLaneRows] =
            kByPairs ? decode(second, 4 * half).words[0] : values.words[1];
      }
    }
  }
};

#endif  // JK_HOPPER_DEVICE

}  // namespace jk::gpu::hopper

#endif  // JK_HOPPER_HOST
