#include "ops/dequantize/cpu.h"

#include "cpu/blocks.h"
#include "cpu/threads.h"

namespace jk {
namespace {

using namespace cpu;

template <typename F>
void Decode(const QuantizedMatrix& matrix, int64_t first, int runs, float* values) {
  // As unsigned bytes, int8 levels are 128 too large.
  constexpr uint8_t kAdded = F::kLevels == Levels::kLinear ? 0 : 128;
  for (int64_t run = first; run < first + runs; ++run) {
    uint8_t codes[kRun];
    for (int part = 0; part < kRunParts; ++part) {
      Write(codes + part * sizeof(RunInts), RunBytes(ReadCodes<F>(matrix, run, part)) + kAdded);
    }
    for (int group = 0; group < F::kRunGroups; ++group) {
      const GroupScale w = ReadScale<F>(matrix, run * F::kRunGroups + group);
      for (int i = 0; i < F::kGroup; i += kLanes, values += kLanes) {
        const Ints levels = Ints(Widen8(codes + group * F::kGroup + i)) - (F::kZero + kAdded);
        Store(values, __builtin_convertvector(levels, Floats) * w.scale - w.minimum);
      }
    }
  }
}

// An FP8 code, moved to where float16 has its fields, is its value over 2^8.
template <>
void Decode<FP8>(const QuantizedMatrix& matrix, int64_t first, int runs, float* values) {
  using Shorts = Like<int16_t, Ints>;
  constexpr int kStep = 2 * kLanes;
  for (int64_t run = first; run < first + runs; ++run) {
    const float scale = 256 * Read<float>(matrix.scales + (run >> matrix.scale_shift) * 4);
    for (int i = 0; i < kRun; i += kStep, values += kStep) {
      const uint8_t* codes = matrix.codes + run * kRun + i;
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would convert each half by itself.
      const Shorts wide = Shorts(_mm256_cvtepi8_epi16(Read<__m128i>(codes)));
#else
      const Shorts wide =
          __builtin_convertvector(Read<VectorOf<int8_t, kStep>::Type>(codes), Shorts);
#endif
      const Shorts fields = wide * 128 & ~0x4000;
      Float16 halves[kStep];
      Write(halves, fields | ((fields + 0x80) & 0x4000));  // Only NaN's code carries that far.
      Store(values, Load(halves) * scale), Store(values + kLanes, Load(halves + kLanes) * scale);
    }
  }
}

}  // namespace

RunDecoder cpu::DecoderOf(QType qtype) {
  RunDecoder decode = nullptr;
  VisitFormat(qtype, [&](auto format) { decode = Decode<decltype(format)>; });
  return decode;
}

void Dequantize(const Device& device, const DequantizeArgs& args) {
  const QuantizedMatrix& matrix = args.matrix;
  const RunDecoder decode = DecoderOf(matrix.qtype);
  VisitFloat(args.dtype, [&](auto type) {
    ParallelFor(device, args.count, matrix.runs * kRun, [&](int64_t begin, int64_t end) {
      float values[kDecodedRuns * kRun];
      const float scale = args.scale;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = args.Row(i);
        const bool valid = InRange(row, matrix.rows);
        for (int64_t run = 0; run < matrix.runs; run += kDecodedRuns) {
          const int runs = Min<int64_t>(kDecodedRuns, matrix.runs - run);
          if (valid) decode(matrix, row * matrix.runs + run, runs, values);
          auto* y = static_cast<decltype(type)*>(args.y) + (i * matrix.runs + run) * kRun;
          for (int j = 0; j < runs * kRun; j += kLanes) {
            Store(y + j, valid ? Load(values + j) * scale : Splat(NaN()));
          }
        }
      }
    });
  });
}

}  // namespace jk
