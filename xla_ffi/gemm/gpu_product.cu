// Chooses a product's kernel.
#include "gemm/portable.h"
#include "gemm/product.h"

namespace jk {
namespace {

using namespace gpu;
using namespace gpu::portable;

using Small = Shape<32, 64, 256, 2, 2>;  // for products that memory bounds
using Large = Shape<128, 128, 128, 2, 4>;

constexpr int kFewGroupRows = 12;  // on average, so that most groups still fit in one tile

// Calls visit(T{}) with the type in which two factors are multiplied. As in `linear`, bfloat16
// activations narrow a float32 weight.
template <typename Visitor>
void VisitProductType(DType activations, DType weight, Visitor visit) {
  const bool narrows = activations == DType::kBFloat16 && weight == DType::kFloat32;
  VisitFloat(activations == weight || narrows ? activations : DType::kFloat32, visit);
}

void QuantizedProduct(const Device& device, const ProductJob& job, const InputNorm& norm) {
  RequireGpuLayout(job.across.quantized);
  Require(job.down.dense.dtype == DType::kBFloat16, "quantised weights take x in bfloat16");
  // The kernel for few tokens takes the terms in an order of its own.
  const bool is_plain = !job.transposed && !job.output.fill && !job.exact;
  const int few = job.groups.starts ? kFewGroupRows : kTile;
  if (is_plain && job.UsualRows() <= (norm.weight ? kGpuFewTokens : few))
    return FewTokensProduct(device, job, norm);
  Require(!norm.weight, "too many tokens for a fused norm");
  if (QuantizedOnHopper(device, job)) return;
  if (job.transposed)
    return Run<Loop<BFloat16, Large, Quantized, Transposed::kAcross>>(device, job);
  // Large tiles would leave most multiprocessors idle.
  const int64_t tiles = job.UsualRowTiles(Large::kRows) * CeilDiv(job.outputs, Large::kColumns);
  if (is_plain && (job.UsualRows() <= 2 * kGpuFewTokens || 2 * tiles < Multiprocessors())) {
    return FewTokensProduct(device, job, norm);
  }
  Run<Loop<BFloat16, Large, Quantized, Transposed::kNeither>>(device, job);
}

}  // namespace

void Product(const Device& device, const ProductArgs& args) {
  const ProductJob job(args);
  if (!args.dense) return QuantizedProduct(device, job, args.norm);
  Require(!args.norm.weight, "this product takes no fused norm");
  if (DenseOnHopper(device, job)) return;
  VisitProductType(args.x.dtype, args.dense.dtype, [&](auto type) {
    using T = decltype(type);
    if (args.transposed) return Run<Loop<T, Large, Dense, Transposed::kAcross>>(device, job);
    if (job.UsualRows() <= Small::kRows)
      return Run<Loop<T, Small, Dense, Transposed::kNeither>>(device, job);
    Run<Loop<T, Large, Dense, Transposed::kNeither>>(device, job);
  });
}

void OuterProduct(const Device& device, const OuterProductArgs& args) {
  const OuterJob job(args);
  if (OuterOnHopper(device, job)) return;
  VisitProductType(args.a.values.dtype, args.b.values.dtype, [&](auto type) {
    Run<Loop<decltype(type), Large, Dense, Transposed::kBoth>>(device, job);
  });
}

}  // namespace jk
