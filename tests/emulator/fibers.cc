// To expose missing barriers, each lane runs as far ahead of its warp as it can, and each warp of
// its block; and the order in which they run flips from one block and one launch to the next.
#include "emulator/fibers.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "common/device.h"
#include "common/platform.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

bool jk::UsesStreams() { return false; }

namespace jk::gpu::emulator {
namespace {

constexpr int kMaxThreads = 1024, kMaxLanes = 64;
constexpr size_t kStackBytes = 256 << 10, kCanaryBytes = 1024;
constexpr unsigned char kPoison = 0xff;  // NaN in every float type but FP8 fnuz, and index -1

enum class State { kReady, kAtWarp, kAtBlock, kAwaiting, kDone };

// swapcontext makes a system call, so it only starts a fiber, and _longjmp does the switching.
struct Fiber {
  jmp_buf context;
  bool started = false;
  char* stack = nullptr;
  dim3 index;
  State state;
  Site site;
  Instruction instruction;
  void* operands;
};

Fiber fibers[kMaxThreads];
Fiber* running;
jmp_buf scheduler;
const std::function<void()>* body;
const char* fault;
bool stops_at_await;
std::vector<unsigned char> shared;

__attribute__((noinline)) void Pause(State state) {
  running->state = state;
  if (_setjmp(running->context) == 0) _longjmp(scheduler, 1);
}

void FiberMain() {
  for (;;) {
    (*body)();
    Pause(State::kDone);
  }
}

void Start(Fiber& fiber) {
  if (!fiber.stack) {
    void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) throw std::bad_alloc();
    mprotect(stack, 4096, PROT_NONE);
    fiber.stack = static_cast<char*>(stack);
  }
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  // Uneven tops keep the stacks out of each other's cache sets.
  context.uc_stack.ss_size = kStackBytes - (&fiber - fibers) % 64 * 320;
  makecontext(&context, FiberMain, 0);
  fiber.started = true;
  setcontext(&context);
}

std::string Describe(dim3 index) {
  return "(" + std::to_string(index.x) + ", " + std::to_string(index.y) + ", " +
         std::to_string(index.z) + ")";
}

std::string Describe(const Fiber& fiber) {
  const std::string who = "thread " + Describe(fiber.index);
  if (fiber.state == State::kDone) return who + " has returned";
  if (!fiber.site.file) return who;
  return who + " is at " + fiber.site.file + ":" + std::to_string(fiber.site.line);
}

[[noreturn]] void Report(const std::string& problem) {
  throw std::runtime_error("emulated block " + Describe(blockIdx) + ": " + problem);
}

__attribute__((noinline)) void Resume(Fiber& fiber) {
  running = &fiber;
  threadIdx = fiber.index;
  if (_setjmp(scheduler) == 0) fiber.started ? _longjmp(fiber.context, 1) : Start(fiber);
  const Fiber& paused = *std::exchange(running, nullptr);
  if (fault) Report(fault + (": " + Describe(paused)));
}

void RequireTogether(const Fiber& a, const Fiber& b) {
  const bool same_site = a.site.line == b.site.line &&
                         (a.site.file == b.site.file || !std::strcmp(a.site.file, b.site.file));
  if (a.state == b.state && (a.state == State::kDone || same_site)) return;
  const bool warp = a.state == State::kAtWarp || b.state == State::kAtWarp;
  Report(std::string(warp ? "not all lanes reach a warp instruction: "
                          : "not all threads reach a barrier: ") +
         Describe(a) + ", but " + Describe(b));
}

bool AnyAwaits(const Fiber* first, int count) {
  return stops_at_await && std::any_of(first, first + count, [](const Fiber& fiber) {
           return fiber.state == State::kAwaiting;
         });
}

void Abandon() {
  for (Fiber& fiber : fibers) fiber.started = false, fiber.state = State::kReady;
}

// Until it reaches a barrier or returns.
void RunWarp(Fiber* warp, int present, int lanes, bool backwards) {
  for (;;) {
    for (int i = 0; i < present; ++i) Resume(warp[backwards ? present - 1 - i : i]);
    if (AnyAwaits(warp, present)) return;
    for (int i = 1; i < present; ++i) RequireTogether(warp[0], warp[i]);
    if (warp->state != State::kAtWarp) return;
    if (present < lanes) {
      Report("not all lanes reach a warp instruction: the block ends inside a warp, and " +
             Describe(*warp));
    }
    void* operands[kMaxLanes];
    for (int i = 0; i < lanes; ++i) operands[i] = warp[i].operands;
    warp->instruction(operands, lanes);
  }
}

// Gives whether it stopped at Await.
bool RunBlock(int threads, int lanes, bool backwards) {
  std::memset(shared.data(), kPoison, shared.size());
  const int warps = CeilDiv(threads, lanes);
  do {
    for (int i = 0; i < warps; ++i) {
      const int first = (backwards ? warps - 1 - i : i) * lanes;
      RunWarp(fibers + first, Min(lanes, threads - first), lanes, backwards);
    }
    if (AnyAwaits(fibers, threads)) return Abandon(), true;
    for (int i = 1; i < warps; ++i) RequireTogether(fibers[0], fibers[i * lanes]);
  } while (fibers[0].state != State::kDone);
  for (size_t i = shared.size() - kCanaryBytes; i < shared.size(); ++i) {
    if (shared[i] != kPoison) Report("a write went past the end of dynamic shared memory");
  }
  return false;
}

// XLA's CPU threads flush subnormals to zero, which GPUs do not.
struct IeeeArithmetic {
  fenv_t saved;
  IeeeArithmetic() { fegetenv(&saved), fesetenv(FE_DFL_ENV); }
  ~IeeeArithmetic() { fesetenv(&saved); }
};

bool RunGrid(dim3 grid, dim3 block, int lanes, size_t shared_bytes,
             const std::function<void()>& kernel, bool until_await) {
  const int64_t threads = int64_t{block.x} * block.y * block.z;
  Require(threads > 0 && threads <= kMaxThreads && block.z <= 64, "no GPU runs such a block");
  Require(grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535, "no GPU runs such a grid");

  static std::mutex mutex;
  static unsigned launches = 0;
  const std::lock_guard lock(mutex);
  const IeeeArithmetic arithmetic;
  gridDim = grid, blockDim = block, body = &kernel, fault = nullptr, stops_at_await = until_await;
  shared.resize(shared_bytes + kCanaryBytes);
  for (unsigned i = 0; i < threads; ++i) {
    fibers[i].index = {i % block.x, i / block.x % block.y, i / block.x / block.y};
  }
  const bool backwards = !until_await && ++launches % 2;
  bool awaited = false;
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  try {
    for (uint64_t step = 0; step < blocks; ++step) {
      const uint64_t i = backwards ? blocks - 1 - step : step;
      blockIdx = dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
      awaited |= RunBlock(threads, lanes, backwards != i % 2);
    }
  } catch (...) {
    Abandon();  // Some are stuck inside the kernel.
    throw;
  }
  return awaited;
}

}  // namespace

void Run(dim3 grid, dim3 block, int lanes, size_t shared_bytes,
         const std::function<void()>& kernel) {
  RunGrid(grid, block, lanes, shared_bytes, kernel, false);
}

bool RunUntilAwait(dim3 grid, dim3 block, int lanes, size_t shared_bytes,
                   const std::function<void()>& kernel) {
  return RunGrid(grid, block, lanes, shared_bytes, kernel, true);
}

void Await() {
  if (stops_at_await) Pause(State::kAwaiting);
}

void MeetWarp(Instruction instruction, void* operands, Site site) {
  running->instruction = instruction, running->operands = operands, running->site = site;
  Pause(State::kAtWarp);
}

void MeetBlock(Site site) {
  running->site = site;
  Pause(State::kAtBlock);
}

void* SharedMemory() { return shared.data(); }

void Fault(const char* problem, Site site) {
  if (!running) throw std::runtime_error(problem + (" on the host, in " + std::string(site.file)));
  fault = problem, running->site = site, running->state = State::kReady;
  _longjmp(scheduler, 1);
}

}  // namespace jk::gpu::emulator

// Kernels are compiled with -fsanitize=alignment,bounds, which calls these. Each is first given a
// record that begins with the source location.
using jk::gpu::emulator::Fault, jk::gpu::emulator::Site;
extern "C" void __ubsan_handle_type_mismatch_v1(void* record, void*) {
  Fault("misaligned address", *static_cast<Site*>(record));
}
extern "C" void __ubsan_handle_out_of_bounds(void* record, void*) {
  Fault("array index out of bounds", *static_cast<Site*>(record));
}
