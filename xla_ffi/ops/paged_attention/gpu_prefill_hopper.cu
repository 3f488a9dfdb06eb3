#include "ops/paged_attention/gpu.h"
namespace jk::gpu {
bool PrefillOnHopper(const Device&, const TiledArgs&) { return false; }
}  // namespace jk::gpu
