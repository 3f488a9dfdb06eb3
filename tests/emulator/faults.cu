// Kernels with a choice of mistakes, for testing the emulator itself.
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

// Without a mistake, this multiplies. The mistakes are made by the last thread of the last block.
__global__ void EarlyKernel(std::string_view mistake, const float* x, float* weight, float* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const bool errs = i == 2 * kThreads - 1;
  float product = weight[i];
  __syncthreads();
  if (errs && mistake == "read an operand") product *= x[i];
  if (errs && mistake == "write a result") y[i] = 0;
  if (errs && mistake == "write a weight") weight[i] = 0;
  if (mistake == "never wait") return;
  if (!(errs && mistake == "one thread does not wait")) AwaitEarlierKernels();
  y[i] = product * x[i];
}

}  // namespace

JK_HANDLER(emulator_early) {
  const auto floats = [](Buffer buffer) {
    return buffer.Expect(DType::kFloat32, 2 * kThreads).as<float>();
  };
  LaunchEarly(EarlyKernel, {2, kThreads}, call.device, call.Text("mistake"), floats(call.In("x")),
              floats(call.In("weight")), floats(call.Out("y")));
}

JK_HANDLER(emulator_fault) {
  const std::string_view mistake = call.Text("mistake");
  const int threads = mistake == "half a warp" ? kWarpSize / 2 : kThreads;
  Launch(ReverseKernel, {1, dim3(threads), kThreads * sizeof(float)}, call.device, mistake,
         call.Out("out").Expect(DType::kFloat32, kThreads).as<float>());
}

}  // namespace jk
