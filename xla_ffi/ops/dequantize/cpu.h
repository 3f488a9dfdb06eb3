#pragma once

#include "ops/dequantize/dequantize.h"

namespace jk::cpu {

// A piece of a row goes through float32 in the L1 cache, so that formats and types add templates
// rather than multiply them.
inline constexpr int kDecodedRuns = 32;

// Decodes `runs` runs, from the matrix's run number `first` on.
using RunDecoder = void (*)(const QuantizedMatrix& matrix, int64_t first, int runs, float* values);
RunDecoder DecoderOf(QType qtype);

}  // namespace jk::cpu
