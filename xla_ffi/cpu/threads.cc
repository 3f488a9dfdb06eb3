#include "cpu/threads.h"

#include <atomic>
#include <memory>
#include <thread>

#include "common/platform.h"

namespace jk {

bool UsesStreams() { return false; }

namespace cpu {
namespace {

// Threads claim ranges from a counter. The caller works too, and waits only for ranges that have
// been claimed: waiting for a queued task could deadlock, since callers are pool threads as well.
struct Loop {
  const void* body;
  void (*run)(const void*, int64_t, int64_t);
  int64_t count, grain;
  int threads;
  std::atomic<int64_t> claimed{0}, finished{0};

  void Work() {
    int64_t begin = claimed.load(std::memory_order_relaxed);
    while (begin < count) {
      // Long ranges first, for streaming; short ones last, so that threads end together.
      const int64_t end = Min(count, begin + Max(grain, (count - begin) / (2 * threads)));
      if (!claimed.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
      run(body, begin, end);
      finished.fetch_add(end - begin, std::memory_order_release);
      begin = claimed.load(std::memory_order_relaxed);
    }
  }
};

}  // namespace

void RunChunks(const Device& device, int64_t count, int64_t item_cost, const void* body,
               void (*run)(const void*, int64_t, int64_t)) {
  if (count <= 0) return;
  const int64_t grain = CeilDiv(kChunkCost, Max<int64_t>(item_cost, 1));
  const int threads = Min<int64_t>(ThreadCount(device), count / grain);
  if (threads <= 1) return run(body, 0, count);

  // Shared, because a task may start after this call has returned.
  const auto loop = std::make_shared<Loop>();
  loop->body = body, loop->run = run, loop->count = count, loop->grain = grain;
  loop->threads = threads;
  for (int helper = 1; helper < threads; ++helper) device.pool->Schedule([loop] { loop->Work(); });
  loop->Work();
  for (int spins = 0; loop->finished.load(std::memory_order_acquire) < count;) {
    if (spins < 20000) {
      ++spins;
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace cpu
}  // namespace jk
