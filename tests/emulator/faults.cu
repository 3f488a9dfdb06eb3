// A kernel with a choice of mistakes, for testing the emulator itself.
#include "common/call.h"
#include "gpu/vector.h"

namespace jk {
namespace {

using namespace gpu;

constexpr int kThreads = 128;

// Without a mistake, this reverses 0, 1, ..., kThreads - 1.
__global__ void ReverseKernel(std::string_view mistake, float* out) {
  __shared__ float fixed[kThreads];
  float* shared = DynamicShared<float>();
  const int thread = threadIdx.x;
  if (mistake == "shuffle in a branch" && thread % kWarpSize < 16) ShuffleXor(thread, 1);
  if (mistake == "return before a barrier" && thread >= 64) return;
  if (mistake == "barrier in a branch" && thread >= 64) __syncthreads();
  if (mistake == "shuffle beyond the warp") ShuffleXor(thread, kWarpSize);
  if (mistake == "misaligned load") out[0] = Load<4>(shared + 1)[0];
  if (mistake == "static overrun") out[0] = fixed[thread + 1];
  if (mistake == "dynamic overrun") shared[thread + 1] = 0;
  SyncWarp();
  shared[thread] = fixed[thread] = thread;
  if (mistake != "no barrier") __syncthreads();
  out[thread] = shared[kThreads - 1 - thread];
}

}  // namespace

JK_HANDLER(emulator_fault) {
  const std::string_view mistake = call.Text("mistake");
  const int threads = mistake == "half a warp" ? kWarpSize / 2 : kThreads;
  Launch(ReverseKernel, {1, dim3(threads), kThreads * sizeof(float)}, call.device, mistake,
         call.Out("out").Expect(DType::kFloat32, kThreads).as<float>());
}

}  // namespace jk
