#include "common/copy.h"
#include "gpu/async_copy.h"
#include "gpu/index.h"
#include "gpu/vector.h"

namespace jk {
namespace {

constexpr int kThreads = 256;

template <typename Word>
__global__ void __launch_bounds__(kThreads) CopyKernel(Word* to, const Word* from, int64_t words) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < words) to[i] = from[i];
}

template <typename Word>
void CopyWords(const Device& device, void* to, const void* from, int64_t bytes) {
  const int64_t words = bytes / sizeof(Word);
  gpu::Launch(CopyKernel<Word>, {gpu::Blocks(words, kThreads), kThreads}, device,
              static_cast<Word*>(to), static_cast<const Word*>(from), words);
}

}  // namespace

void CopyBytes(const Device& device, void* to, const void* from, int64_t bytes) {
  const bool wide = gpu::Aligned(to, from) && bytes % gpu::kChunkBytes == 0;
  (wide ? CopyWords<gpu::Chunk> : CopyWords<uint8_t>)(device, to, from, bytes);
}

}  // namespace jk
