// The size of a launch. Each vendor's header includes this once it has dim3.
#pragma once

namespace jk::gpu {

struct LaunchShape {
  dim3 grid, block;
  size_t shared_bytes = 0;
  // A hint for an early launch: the most shared memory that a multiprocessor should set aside.
  size_t shared_budget = 0;
  unsigned cluster = 1;  // blocks, on Hopper
};

}  // namespace jk::gpu
