// Runs the threads of a GPU launch on the host, one fiber each, a block at a time.
#pragma once

#include <cstddef>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// Those of the running fiber. Launches take turns, so these and __shared__ can be plain globals.
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace jk::gpu::emulator {

// As a default argument, the caller's place in the source.
struct Site {
  const char* file;
  int line;
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

// Carries out one instruction for a whole warp, given each lane's operands.
using Instruction = void (*)(void* const* operands, int lanes);

// Throws if a thread faults, or if threads disagree about a barrier or warp instruction.
void Run(dim3 grid, dim3 block, int lanes, size_t shared_bytes,
         const std::function<void()>& kernel);

// The same, but a thread stops for good at Await, and so does whichever waits for it. Gives whether
// any got there.
bool RunUntilAwait(dim3 grid, dim3 block, int lanes, size_t shared_bytes,
                   const std::function<void()>& kernel);

// The rest is for a running kernel.
void Await();
void MeetWarp(Instruction instruction, void* operands, Site site);
void MeetBlock(Site site);
void* SharedMemory();
[[noreturn]] void Fault(const char* problem, Site site = {});

}  // namespace jk::gpu::emulator
