#include "common/block_formats.h"

#include "common/call.h"

namespace jk {
namespace {

QType ParseQType(std::string_view text) {
#define JK_PARSE(name) \
  if (text == #name) return QType::k##name;
  JK_INTEGER_FORMATS(JK_PARSE)
  JK_PARSE(FP8)
#undef JK_PARSE
  throw std::invalid_argument("unknown qtype");
}

}  // namespace

QuantizedMatrix ReadQuantizedMatrix(const Call& call) {
  const Buffer codes = call.In("codes"), scales = call.In("scales");
  QuantizedMatrix matrix{ParseQType(call.Text("qtype")), 0, codes.leading(2)};
  for (int shift = 0; matrix.qtype == QType::kFP8 && shift <= 2; ++shift) {
    if (scales.dim(-2) << shift == codes.dim(-2)) matrix.scale_shift = shift;
  }
  VisitFormat(matrix.qtype, [&](auto format) {
    using F = decltype(format);
    const int64_t blocks = codes.leading(1), runs = blocks * F::kBlockRuns;
    const auto bytes = [](const Buffer& plane, int64_t size) {
      return plane.Expect(DType::kUint8, size).as<const uint8_t>();
    };
    matrix.runs = codes.dim(-2) * F::kBlockRuns;
    matrix.codes = bytes(codes, runs * F::kLowBytes);
    matrix.scales = bytes(scales, (blocks >> matrix.scale_shift) * F::kHeaderBytes);
    if (F::kHighBits) matrix.high_bits = bytes(call.In("high_bits"), runs * F::kHighBytes);
  });
  return matrix;
}

}  // namespace jk
