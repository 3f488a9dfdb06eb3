#include "common/call.h"
#include "ops/grouped/grouped.h"

namespace jk {
namespace {

int32_t Size(int64_t size) {
  Require(0 < size && size < INT32_MAX - (1 << 16), "a size is 0, or too large");
  return size;
}

Groups ReadGroups(const Call& call, int64_t count, int64_t rows) {
  if (const Buffer ids = call.OptionalIn("ids")) {
    return {Size(count), Size(rows), nullptr, ids.Expect(DType::kInt32, rows).as<int32_t>()};
  }
  return {Size(count), Size(rows),
          call.In("starts").Expect(DType::kInt32, count + 1).as<int32_t>()};
}

RowOrder ReadOrder(const Call& call, int32_t rows, const Buffer& input, int64_t copies) {
  Require(int64_t{Size(input.leading(1))} * Size(copies) == rows, "an input has the wrong rows");
  return {call.OptionalIn("order").Expect(DType::kInt32, rows).as<int32_t>(), rows, 0,
          Divisor(copies)};
}

}  // namespace

JK_HANDLER(group_rows) {
  const Buffer ids = call.In("ids");
  GroupRowsArgs args{Size(call.Int("groups")), Size(ids.size())};
  args.ids = ids.Expect(DType::kInt32, args.rows).as<int32_t>();
  args.order = call.Out("order").Expect(DType::kInt32, args.rows).as<int32_t>();
  args.starts = call.Out("starts").Expect(DType::kInt32, args.groups + 1).as<int32_t>();
  GroupRows(call.device, args);
}

JK_HANDLER(grouped_product) {
  const Buffer x = call.In("x"), dense = call.OptionalIn("weight");
  const bool gated = call.Has("activation");
  const Buffer last = call.Out(gated ? "hidden" : "y");
  ProductArgs args{};
  args.groups = ReadGroups(call, (dense ? dense : call.In("codes")).dim(0), last.leading(1));
  args.order = ReadOrder(call, args.groups.rows, x, call.Int("copies"));
  args.inputs = Size(x.dim(-1)), args.outputs = Size(last.dim(-1) << gated);
  args.x = x.Floats(x.size());
  args.transposed = call.Flag("transposed"), args.exact = call.Has("exact") && call.Flag("exact");
  const int64_t lines =
      Size(int64_t{args.groups.count} * (args.transposed ? args.inputs : args.outputs));
  const int64_t line = args.transposed ? args.outputs : args.inputs;
  if (dense) {
    args.dense = dense.Floats(lines * line);
  } else {
    args.quantized = ReadQuantizedMatrix(call);
    Require(args.quantized.rows == lines && args.quantized.runs * kRun == line,
            "the weight does not match x and y");
    args.int8 = call.Flag("int8") && !args.transposed;
  }
  args.bias = call.OptionalIn("bias").Floats(int64_t{args.groups.count} * args.outputs);
  if (args.bias) args.bias_share = call.Float("bias_share");
  args.fill = call.OptionalIn("fill").Expect(DType::kFloat32, 1).as<float>();
  Require(!args.fill || args.groups.starts, "only sorted rows are filled");
  args.dtype = last.Floats(last.size()).dtype;
  args.y = call.OptionalOut("y").Expect(args.dtype, int64_t{args.groups.rows} * args.outputs).data;
  if (gated) {
    args.activation = ReadActivation(call), args.half = Size(call.Int("half"));
    Require(!args.transposed && last.dim(-1) % args.half == 0, "y is not packings of two halves");
    args.hidden = last.data;
  }
  const Buffer scratch = call.OptionalOut("scratch");
  args.scratch = scratch.Expect(DType::kUint8, scratch.size()).data;
  args.scratch_bytes = scratch.size();
  Product(call.device, args);
}

JK_HANDLER(grouped_outer) {
  const Buffer a = call.In("a"), b = call.In("b"), y = call.Out("y");
  OuterProductArgs args{};
  args.groups =
      ReadGroups(call, y.dim(0), int64_t{Size(a.leading(1))} * Size(call.Int("a_copies")));
  Require(args.groups.starts, "the rows must be sorted");
  const auto factor = [&](const Buffer& buffer, const char* copies) {
    return OuterFactor{buffer.Floats(buffer.size()), Size(buffer.dim(-1)),
                       ReadOrder(call, args.groups.rows, buffer, call.Int(copies))};
  };
  args.a = factor(a, "a_copies"), args.b = factor(b, "b_copies");
  args.dtype =
      y.Floats(int64_t{Size(int64_t{args.groups.count} * args.a.width)} * args.b.width).dtype;
  args.y = y.data;
  OuterProduct(call.device, args);
}

JK_CONSTANT(grouped_cpu_rows, kCpuGroupRows);

}  // namespace jk
