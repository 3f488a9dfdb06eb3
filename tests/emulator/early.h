// Checks that a kernel which starts early leaves its buffers alone until it may touch them.
#pragma once

#include <functional>

namespace jk::gpu::emulator {

// Calls `run` with the buffers of the current call protected: the op's `read_early` operands
// against writes, and all others against any access. A running kernel that makes one faults.
void WithBuffersProtected(const std::function<void()>& run);

}  // namespace jk::gpu::emulator
