#include "cpu/threads.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "common/platform.h"

namespace jk {

bool UsesStreams() { return false; }

namespace cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;
constexpr auto kRelaxed = std::memory_order_relaxed;

// Waking a thread takes longer than a small model's whole product, so a helper waits this long for
// another loop before it returns to XLA's pool. It returns after kTenure in any case, so that the
// pool's other tasks get their turn.
constexpr auto kPatience = 100us;
constexpr auto kTenure = 20ms;
constexpr auto kLongWait = 5us;
// Loops that may run at once. Further callers find the cores busy anyway, and work alone.
constexpr int kTeams = 32, kSeats = 256;

// Whether ready() came true in time. A long wait yields, since with more threads than cores the
// awaited one may need ours.
template <typename Ready>
bool SpinUntil(Ready ready, Clock::duration limit) {
  for (const auto start = Clock::now();;) {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    const auto waited = Clock::now() - start;
    if (waited > limit) return false;
    if (waited > kLongWait) std::this_thread::yield();
  }
}

// Each thread has a seat with an equal share of the loop, and takes from the others' when its own
// is done. The caller works too, and waits only for ranges that have been claimed: waiting for a
// queued task could deadlock, since callers are pool threads as well.
//
// Teams are static, because a helper may start after its loop has ended. It then finds nothing to
// claim, or part of a later loop. A claim keeps that loop from ending, so its fields are safe to
// read.
class Team {
 public:
  bool TryToHire() { return !hired_.exchange(true, std::memory_order_acquire); }

  // Needs the team to be hired, and releases it.
  void Run(const ThreadPool& pool, int threads, int64_t count, int64_t grain, const void* body,
           RangeFunction run, bool patient) {
    body_ = body, run_ = run;
    threads_.store(threads, kRelaxed), grain_.store(grain, kRelaxed);
    for (int i = 0; i < threads; ++i) {
      seats_[i].end = count * (i + 1) / threads;
      seats_[i].left.store(seats_[i].end - count * i / threads, std::memory_order_release);
    }
    unfinished_.fetch_add(count, std::memory_order_acq_rel);
    for (int i = 1; i < threads; ++i) {
      if (seats_[i].TryToTake()) pool.Schedule([this, i, patient] { Help(i, patient); });
    }
    Work(0);
    SpinUntil([&] { return unfinished_.load(std::memory_order_acquire) == 0; },
              Clock::duration::max());
    hired_.store(false, std::memory_order_release);
  }

 private:
  struct alignas(128) Seat {
    std::atomic<int64_t> left{0};  // Items [end - left, end) are unclaimed.
    int64_t end = 0;
    std::atomic<bool> taken{false};  // by a helper that is queued or running

    bool HasWork() const { return left.load(kRelaxed) > 0; }
    bool TryToTake() { return !taken.load(kRelaxed) && !taken.exchange(true, kRelaxed); }
  };

  void Work(int own) {
    const int threads = threads_.load(kRelaxed);
    for (int i = 0; i < threads; ++i) {
      Seat& seat = seats_[(own + i) % threads];
      int64_t done = 0;
      for (int64_t left = seat.left.load(kRelaxed); left > 0;) {
        // Long ranges first, for the prefetcher; short ones last, so that threads end together.
        const int64_t size = Min(left, Max(grain_.load(kRelaxed), left / 2));
        if (!seat.left.compare_exchange_weak(left, left - size, std::memory_order_acquire))
          continue;
        run_(body_, seat.end - left, seat.end - left + size);
        done += size, left = seat.left.load(kRelaxed);
      }
      if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
    }
  }

  void Help(int own, bool patient) {
    Seat& seat = seats_[own];
    const auto has_work = [&] { return seat.HasWork(); };
    const auto leave_at = Clock::now() + kTenure;
    do {
      do {
        Work(own);
      } while (patient && Clock::now() < leave_at && SpinUntil(has_work, kPatience));
      seat.taken.store(false, kRelaxed);
      // Ordered with the caller's addition: either it sees the empty seat, or we see its loop.
      unfinished_.fetch_add(0, std::memory_order_acq_rel);
    } while (has_work() && seat.TryToTake());
  }

  alignas(128) std::atomic<bool> hired_{false};
  alignas(128) const void* body_ = nullptr;
  RangeFunction run_ = nullptr;
  std::atomic<int> threads_{0};
  std::atomic<int64_t> grain_{0};
  alignas(128) std::atomic<int64_t> unfinished_{0};
  Seat seats_[kSeats];
};

Team teams[kTeams];

}  // namespace

void RunChunks(const Device& device, int64_t count, int64_t item_cost, const void* body,
               RangeFunction run) {
  if (count <= 0) return;
  const int64_t grain = CeilDiv(kChunkCost, Max<int64_t>(item_cost, 1));
  const int threads = Min<int64_t>(Min(ThreadCount(device), kSeats), count / grain);
  for (int i = 0; threads > 1 && i < kTeams; ++i) {
    // Only the first team's helpers wait, so that they never fill the pool.
    if (teams[i].TryToHire()) {
      return teams[i].Run(*device.pool, threads, count, grain, body, run, i == 0);
    }
  }
  run(body, 0, count);
}

}  // namespace cpu
}  // namespace jk
