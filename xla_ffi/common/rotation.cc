#include "common/rotation.h"

#include "common/call.h"

namespace jk {

Rotation ReadRotation(const Call& call, int64_t tokens, int64_t head_dim) {
  Require(head_dim < (1 << 30), "a head is too long");
  Rotation rotation;
  int64_t size = 0;
  if (const Buffer cos = call.OptionalIn("cos")) {
    size = cos.dim(-1);
    rotation.pairing = Pairing::kDense;
    rotation.cos = cos.Floats(tokens * size);
    rotation.sin = call.In("sin").Floats(tokens * size);
  } else if (const Buffer table = call.OptionalIn("table")) {
    rotation.alternating = table.dtype == DType::kComplex64;
    size = table.dim(-1) * (rotation.alternating ? 2 : 1);
    rotation.table = rotation.alternating ? AnyFloats{table.data} : table.Floats(table.size());
    rotation.table_rows = table.leading(1);
    Require(table.size() > 0, "the table is empty");
    rotation.pairing = call.Flag("interleaved") ? Pairing::kAdjacent : Pairing::kHalves;
    rotation.offset = call.Flag("rotary_last") ? head_dim - size : 0;
    rotation.transposed = call.Flag("inverse");
    if (call.Has("mrope_section")) {
      rotation.axes = 3;
      rotation.axes_interleaved = call.Flag("mrope_interleaved");
      for (int axis = 0; axis < 3; ++axis) {
        const int64_t section = call.IntAt("mrope_section", axis);
        Require(InRange(section, size / 2 + 1), "a section is out of range");
        rotation.sections[axis] = section;
      }
    }
    rotation.positions =
        call.In("positions").Expect(DType::kInt32, rotation.axes * tokens).as<const int32_t>();
  }
  Require(size % 2 == 0 && size <= head_dim, "the rotary size must be even and fit in a head");
  rotation.size = size, rotation.tokens = tokens;
  return rotation;
}

}  // namespace jk
