// A copy between two buffers of the device, in order with its kernels.
#pragma once

#include <cstdint>

#include "common/device.h"

namespace jk {

// Each back end defines it.
void CopyBytes(const Device& device, void* to, const void* from, int64_t bytes);

}  // namespace jk
