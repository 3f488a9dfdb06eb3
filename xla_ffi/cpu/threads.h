// A parallel loop on XLA's thread pool.
#pragma once

#include <cstdint>

#include "common/device.h"

namespace jk::cpu {

// Work that is worth waking another thread for, in elements of an elementwise kernel.
inline constexpr int64_t kChunkCost = 1 << 15;

inline int ThreadCount(const Device& device) { return device.pool ? device.pool->size() : 1; }

using RangeFunction = void (*)(const void* body, int64_t begin, int64_t end);
void RunChunks(const Device& device, int64_t count, int64_t item_cost, const void* body,
               RangeFunction run);

// Calls body(begin, end) on disjoint ranges that cover [0, count), and returns when all are done.
// Ranges cost at least kChunkCost, so small loops stay on the calling thread. The ranges depend on
// the thread count, so results must not. body must not throw.
template <typename Body>
void ParallelFor(const Device& device, int64_t count, int64_t item_cost, const Body& body) {
  RunChunks(device, count, item_cost, &body, [](const void* erased, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(erased))(begin, end);
  });
}

}  // namespace jk::cpu
