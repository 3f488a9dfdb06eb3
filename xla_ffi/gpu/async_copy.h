// Copies from global to shared memory that run behind the computation, where the hardware has
// them. Elsewhere a copy is complete when it returns.
#pragma once

#include <cstdint>

#include "gpu/vendor.h"

namespace jk::gpu {

inline constexpr int kChunkBytes = 16;

struct alignas(kChunkBytes) Chunk {
  uint32_t words[4];
};

// Zeroes all of a chunk but the bytes from `begin` up to `end`.
JK_DEVICE Chunk KeepBytes(Chunk chunk, int begin, int end) {
  const auto first = [](int bytes) {
    return bytes <= 0 ? 0u : bytes >= 4 ? ~0u : (1u << 8 * bytes) - 1;
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) chunk.words[i] &= first(end - 4 * i) & ~first(begin - 4 * i);
  return chunk;
}

// Fills the chunk at `shared` with the first `bytes` of the chunk at `global`, then zeros. With no
// bytes, `global` is not read.
JK_DEVICE void CopyChunkAsync(void* shared, const void* global, int bytes) {
#if defined(__CUDA_ARCH__)
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   uint32_t(__cvta_generic_to_shared(shared))),
               "l"(global), "r"(bytes)
               : "memory");
#else
  Chunk chunk = {};
  if (bytes > 0) chunk = *static_cast<const Chunk*>(global);
  *static_cast<Chunk*>(shared) = bytes < kChunkBytes ? KeepBytes(chunk, 0, bytes) : chunk;
#endif
}

// The same for data that is read once. It leaves the cache first, and so spares the code and the
// small arrays of the kernels that come next. Do not use it where `shared` is a constant distance
// into the block's memory for a whole warp: ptxas 13.0 then emits an illegal instruction, which
// `cuobjdump -sass` shows as `desc[UR1]`.
JK_DEVICE void CopyReadOnceAsync(void* shared, const void* global, int bytes) {
#if defined(__CUDA_ARCH__)
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                   uint32_t(__cvta_generic_to_shared(shared))),
               "l"(global), "r"(bytes), "l"(policy)
               : "memory");
#else
  CopyChunkAsync(shared, global, bytes);
#endif
}

// Closes a group: the copies that this thread has started since the last one.
JK_DEVICE void CommitCopies() {
#if defined(__CUDA_ARCH__)
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's newest kPending groups. Other threads need a barrier as well.
template <int kPending>
JK_DEVICE void WaitForCopies() {
#if defined(__CUDA_ARCH__)
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// A hint that this address will be read soon. It keeps memory busy at no cost in registers.
JK_DEVICE void Prefetch(const void* global) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
#endif
}

}  // namespace jk::gpu
