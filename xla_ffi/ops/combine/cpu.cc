#include "cpu/simd.h"
#include "cpu/threads.h"
#include "ops/combine/combine.h"

namespace jk {
namespace {

using namespace cpu;

constexpr int64_t kPiece = 1024;

template <typename T>
void SumPiece(const CombineArgs& args, int64_t token, int64_t column) {
  const int64_t width = Min(kPiece, args.width - column);
  Floats sums[kPiece / kLanes] = {};
  float poison = 0;
  for (int64_t row = token * args.choices; row < (token + 1) * args.choices; ++row) {
    if (!args.Counts(row)) {
      poison += args.InPlaceOf(row);
      continue;
    }
    const T* from = static_cast<const T*>(args.rows.data) + row * args.width + column;
    const float weight = args.Weight(row);
    ForVectors(width, [&](int64_t i, auto count)
                          JK_LAMBDA { sums[i / kLanes] += Load(from + i, count) * weight; });
  }
  VisitFloat(args.dtype, [&](auto type) {
    auto* y = static_cast<decltype(type)*>(args.y) + token * args.width + column;
    ForVectors(width, [&](int64_t i, auto count) JK_LAMBDA {
      Floats sum = sums[i / kLanes] + poison;
      if (args.residual) sum += Load(args.residual, token * args.width + column + i, count);
      Store(y + i, sum, count);
    });
  });
}

}  // namespace

void Combine(const Device& device, const CombineArgs& args) {
  const int64_t pieces = CeilDiv(args.width, kPiece), cost = args.choices * Min(kPiece, args.width);
  VisitFloat(args.rows.dtype, [&](auto type) {
    ParallelFor(device, args.tokens * pieces, cost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        SumPiece<decltype(type)>(args, i / pieces, i % pieces * kPiece);
    });
  });
}

}  // namespace jk
