#include "common/call.h"
#include "ops/quantize/quantize.h"

namespace jk {

JK_HANDLER(quantize) {
  const Buffer weight = call.In("weight");
  const int64_t blocks = weight.size() / kRun;
  const bool four_bits = call.Text("qtype") == "Q4_0";
  const int64_t code_bytes = blocks * (four_bits ? Q4_0::kLowBytes : Q8_0::kLowBytes);
  Quantize(call.device, {weight.Floats(blocks * kRun), blocks, four_bits,
                         call.Out("codes").Expect(DType::kUint8, code_bytes).as<uint8_t>(),
                         call.Out("scales").Expect(DType::kUint8, 2 * blocks).as<Float16>()});
}

}  // namespace jk
