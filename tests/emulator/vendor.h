// The vendor seam on the host, with JK_EMULATOR lanes. gpu/vendor.h includes and describes it.
#pragma once

#include "emulator/builtins.h"
#include "emulator/early.h"
#include "emulator/fibers.h"
#include "emulator/matrix.h"
#include "gpu/launch_shape.h"

#define JK_GRID_CONSTANT

namespace jk::gpu {

inline constexpr int kWarpSize = JK_EMULATOR;

namespace emulator {

inline int ThisLane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % kWarpSize;
}

template <typename T>
struct Exchange {
  T given, taken;
  int source;

  static void Run(void* const* operands, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      auto& own = *static_cast<Exchange*>(operands[lane]);
      own.taken = static_cast<Exchange*>(operands[own.source])->given;
    }
  }
};

inline void RunBallot(void* const* operands, int lanes) {
  uint64_t votes = 0;
  for (int lane = 0; lane < lanes; ++lane) votes |= *static_cast<uint64_t*>(operands[lane]) << lane;
  for (int lane = 0; lane < lanes; ++lane) *static_cast<uint64_t*>(operands[lane]) = votes;
}

}  // namespace emulator

template <typename T>
__attribute__((noinline)) T Shuffle(T value, int lane, emulator::Site site = {}) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4, "GPUs shuffle only such types");
  emulator::Exchange<T> exchange{value, value, lane & (kWarpSize - 1)};
  emulator::MeetWarp(exchange.Run, &exchange, site);
  return exchange.taken;
}

template <typename T>
__attribute__((noinline)) T ShuffleXor(T value, int mask, emulator::Site site = {}) {
  if (!InRange(mask, kWarpSize)) emulator::Fault("a shuffle reaches outside its warp", site);
  return Shuffle(value, emulator::ThisLane() ^ mask, site);
}

inline uint64_t Ballot(bool predicate, emulator::Site site = {}) {
  uint64_t votes = predicate;
  emulator::MeetWarp(emulator::RunBallot, &votes, site);
  return votes;
}

inline void SyncWarp(emulator::Site site = {}) { Ballot(false, site); }

template <typename T>
T* DynamicShared() {
  return static_cast<T*>(emulator::SharedMemory());
}

inline float FastExp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float FastDivide(float a, float b) { return a * (1.0f / b); }
inline float RoughTanh(float x) { return BitCast<float>(BitCast<uint32_t>(tanhf(x)) & ~0xfffu); }

// Not inlined, since kernels hold many of these and would be slow to compile.
template <typename T>
__attribute__((noinline)) float2 UnpackPair(uint32_t bits) {
  using Bits = decltype(T::bits);
  return {ToFloat(T{Bits(bits)}), ToFloat(T{Bits(bits >> 8 * sizeof(T))})};
}

template <typename T>
__attribute__((noinline)) uint32_t PackPair(float lo, float hi) {
  return FromFloat<T>(lo).bits | uint32_t{FromFloat<T>(hi).bits} << 8 * sizeof(T);
}

// A small GPU, with the shared memory of an MI300 or an H100.
inline int Multiprocessors() { return 16; }
inline int MaxSharedBytes() { return (kWarpSize == 64 ? 64 : 227) * 1024; }

template <typename Kernel>
int ResidentBlocks(Kernel, int, size_t shared_bytes = 0) {
  Require(shared_bytes <= size_t(MaxSharedBytes()), "too much shared memory");
  return 2 * Multiprocessors();
}

template <typename... Params, typename... Args>
void Launch(void (*kernel)(Params...), LaunchShape shape, const Device&, const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  Require(shape.shared_bytes <= size_t(MaxSharedBytes()), "too much shared memory");
  emulator::Run(shape.grid, shape.block, kWarpSize, shape.shared_bytes, [&] { kernel(args...); });
}

inline void AwaitEarlierKernels() { emulator::Await(); }
inline void AdmitNextKernel() {}

// What a kernel does before it waits may have no effect, so that part runs once more, under guard.
template <typename... Params, typename... Args>
void LaunchEarly(void (*kernel)(Params...), LaunchShape shape, const Device& device,
                 const Args&... args) {
  if (device.follows_kernel && shape.grid.x && shape.grid.y && shape.grid.z) {
    emulator::WithBuffersProtected([&] {
      const bool awaited = emulator::RunUntilAwait(shape.grid, shape.block, kWarpSize,
                                                   shape.shared_bytes, [&] { kernel(args...); });
      Require(awaited, "a kernel that starts early never calls AwaitEarlierKernels");
    });
  }
  Launch(kernel, shape, device, args...);
}

}  // namespace jk::gpu
