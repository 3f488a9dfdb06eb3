// The groups take turns, and each is a product of `linear`'s that all the threads share.
#include <algorithm>
#include <utility>

#include "cpu/math.h"
#include "cpu/threads.h"
#include "ops/grouped/grouped.h"
#include "ops/linear/linear.h"
#include "ops/swiglu/swiglu.h"

namespace jk {
namespace {

using namespace cpu;

AnyFloats From(AnyFloats values, int64_t first) {
  if (!values) return values;
  return {static_cast<const char*>(values.data) + first * SizeOf(values.dtype), values.dtype};
}

QuantizedMatrix RowsOf(QuantizedMatrix matrix, int64_t first, int64_t count) {
  VisitFormat(matrix.qtype, [&](auto format) {
    using F = decltype(format);
    const int64_t runs = first * matrix.runs;
    matrix.codes += runs * F::kLowBytes, matrix.high_bits += runs * F::kHighBytes;
    matrix.scales += (runs / F::kBlockRuns >> matrix.scale_shift) * F::kHeaderBytes;
  });
  matrix.rows = count;
  return matrix;
}

void MultiplyGroup(const Device& device, const ProductArgs& args, int64_t group, Places places) {
  if (places.begin == places.end || !InRange(group, args.groups.count)) return;
  LinearArgs product{0, args.outputs, args.inputs, args.x};
  product.dense = From(args.dense, group * args.outputs * args.inputs);
  const int64_t lines = args.transposed ? args.inputs : args.outputs;
  if (!args.dense) product.quantized = RowsOf(args.quantized, group * lines, lines);
  product.bias = From(args.bias, group * args.outputs), product.bias_share = args.bias_share;
  product.y = args.y, product.y_dtype = args.dtype;
  product.int8 = args.int8, product.transposed = args.transposed, product.exact = args.exact;
  product.scratch = args.scratch, product.scratch_bytes = args.scratch_bytes;
  product.order = args.order;
  for (int32_t first = places.begin; first < places.end; first += product.tokens) {
    product.order.first = first, product.tokens = Min(kCpuGroupRows, places.end - first);
    Linear(device, product);
  }
}

void FillTheRest(const Device& device, const ProductArgs& args) {
  const Places rest = args.groups.Of(args.groups.count);
  VisitFloat(args.dtype, [&](auto type) {
    using T = decltype(type);
    ParallelFor(device, rest.end - rest.begin, args.outputs, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        T* y = static_cast<T*>(args.y) + args.order.Row(rest.begin + i) * args.outputs;
        std::fill_n(y, args.outputs, FromFloat<T>(*args.fill));
      }
    });
  });
}

}  // namespace

// A counting sort. While rows are placed, starts[g] is group g's next place, so it ends as the
// start of the group after.
void GroupRows(const Device&, const GroupRowsArgs& args) {
  std::fill_n(args.starts, args.groups + 1, 0);
  for (int32_t row = 0; row < args.rows; ++row) ++args.starts[args.GroupOf(row)];
  for (int32_t g = 0, total = 0; g <= args.groups; ++g)
    total += std::exchange(args.starts[g], total);
  for (int32_t row = 0; row < args.rows; ++row) args.order[args.starts[args.GroupOf(row)]++] = row;
  std::copy_backward(args.starts, args.starts + args.groups, args.starts + args.groups + 1);
  args.starts[0] = 0;
}

void Product(const Device& device, const ProductArgs& args) {
  Require(args.y, "y is missing");
  const Groups& groups = args.groups;
  for (int i = 0; i < (groups.ids ? groups.rows : groups.count); ++i) {
    MultiplyGroup(device, args, groups.ids ? groups.ids[i] : i,
                  groups.ids ? Places{i, i + 1} : groups.Of(i));
  }
  if (args.fill) FillTheRest(device, args);
  if (!args.activation) return;
  const int64_t packings = int64_t{args.groups.rows} * (args.outputs / 2 / args.half);
  Swiglu(device, args.activation,
         {args.dtype, packings, args.half, 2 * args.half, args.y,
          From({args.y, args.dtype}, args.half).data, args.hidden});
}

}  // namespace jk
