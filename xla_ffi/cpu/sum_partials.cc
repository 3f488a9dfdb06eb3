#include "common/sum_partials.h"

#include "cpu/simd.h"

namespace jk {

void SumPartials(const Device&, const float* partials, int64_t rows, int64_t stride, int64_t width,
                 float* total) {
  cpu::ForVectors(width, [&](int64_t j, auto count) {
    cpu::Floats sum{};
    for (int64_t i = 0; i < rows; ++i) sum += cpu::Load(partials + i * stride + j, count);
    cpu::Store(total + j, sum, count);
  });
}

}  // namespace jk
