// The seam between kernels and a GPU vendor. Each vendor's header supplies, in jk::gpu:
//
//   kWarpSize                      32 or 64
//   ShuffleXor(v, mask), Shuffle(v, lane), Ballot(predicate), SyncWarp()
//                                  every lane of the warp must reach these
//   DynamicShared<T>()             the block's dynamic shared memory, aligned to 16 bytes
//   FastExp2(x), FastDivide(a, b)  approximate to about 2 ulp
//   RoughTanh(x)                   to a relative error of 2^-11
//   UnpackPair<T>(bits), PackPair<T>(lo, hi)
//                                  two 16-bit or FP8 values to and from float
//   Launch(kernel, {grid, block, shared_bytes}, device, args...)
//                                  does nothing for an empty grid, and throws on failure
//   LaunchEarly(...)               the same, but if device.follows_kernel, blocks may start while
//                                  earlier kernels run. Until AwaitEarlierKernels() they may only
//                                  read the op's `read_early`, and at least one must call it.
//   AdmitNextKernel()              lets such a kernel start, once every block has called this
//   Multiprocessors(), MaxSharedBytes()
//   ResidentBlocks(kernel, threads, shared_bytes)
//                                  how many blocks the whole GPU runs at once; throws if none fits
//   JK_GRID_CONSTANT               marks a const kernel argument that is indexed at run time
//
// Kernels may also use __global__, __device__, __shared__, __launch_bounds__, __syncthreads,
// __threadfence, __popcll, atomicAdd on integers, threadIdx, blockIdx, blockDim, gridDim and the C
// math functions, which all vendors spell alike.
#pragma once

#include "common/device.h"
#include "common/dtypes.h"

#define JK_DEVICE __device__ __attribute__((always_inline)) inline

#if defined(JK_EMULATOR)
#include "emulator/vendor.h"  // tests/emulator, which runs kernels on the host
#elif defined(__HIP__)
#include "gpu/vendor_hip.h"
#else
#include "gpu/vendor_cuda.h"
#endif
