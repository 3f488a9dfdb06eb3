// Asks early for the memory that a kernel will soon read or write, in order.
#pragma once

#include <cstdint>

#include "common/platform.h"

namespace jk::cpu {

inline constexpr int kPrefetchBytes = 4096;

// Into L2, which can wait for more lines at once than L1 can. The address need not be valid.
JK_INLINE void PrefetchAhead(const void* now, int64_t bytes = kPrefetchBytes) {
  __builtin_prefetch(static_cast<const char*>(now) + bytes, 0, 2);
}

// The same for each cache line of kCount elements.
template <int kCount, typename T>
JK_INLINE void PrefetchLinesAhead(const T* now, int64_t bytes = kPrefetchBytes) {
  for (int i = 0; i < kCount; i += 64 / sizeof(T)) PrefetchAhead(now + i, bytes);
}

}  // namespace jk::cpu
