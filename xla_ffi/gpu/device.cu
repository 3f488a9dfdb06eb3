#include "common/device.h"

namespace jk {

bool UsesStreams() { return true; }

}  // namespace jk
