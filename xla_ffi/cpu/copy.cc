#include "common/copy.h"

#include <cstring>

namespace jk {

void CopyBytes(const Device&, void* to, const void* from, int64_t bytes) {
  std::memcpy(to, from, bytes);
}

}  // namespace jk
