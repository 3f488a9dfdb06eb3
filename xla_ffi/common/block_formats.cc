#include "common/block_formats.h"

#include "common/call.h"

namespace jk {
namespace {

QType ParseQType(std::string_view text) {
#define JK_PARSE(name) \
  if (text == #name) return QType::k##name;
  JK_BLOCK_FORMATS(JK_PARSE)
#undef JK_PARSE
  throw std::invalid_argument("unknown qtype");
}

}  // namespace

QuantizedMatrix ReadQuantizedMatrix(const Call& call) {
  const Buffer codes = call.In("codes");
  QuantizedMatrix matrix{ParseQType(call.Text("qtype")), codes.leading(2)};
  VisitFormat(matrix.qtype, [&](auto format) {
    using F = decltype(format);
    const int64_t blocks = codes.leading(1), runs = blocks * F::kBlockRuns;
    const auto bytes = [](const Buffer& plane, int64_t size) {
      return plane.Expect(DType::kUint8, size).as<const uint8_t>();
    };
    matrix.runs = codes.dim(-2) * F::kBlockRuns;
    matrix.codes = bytes(codes, runs * F::kLowBytes);
    matrix.scales = bytes(call.In("scales"), blocks * F::kHeaderBytes);
    if (F::kHighBits) matrix.high_bits = bytes(call.In("high_bits"), runs * F::kHighBytes);
  });
  return matrix;
}

}  // namespace jk
