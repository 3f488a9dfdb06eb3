#include "ops/attention/attention.h"

namespace jk {

void AttentionBackward(const Device&, const AttentionBackwardArgs&) {
  Require(false, "on a GPU, the backward pass is lowered to cuDNN or XLA and not to this handler");
}

}  // namespace jk
