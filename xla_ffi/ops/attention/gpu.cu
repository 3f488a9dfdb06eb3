#include "ops/attention/attention.h"

namespace jk {

void Attention(const Device&, const DenseAttentionArgs&) { Require(false, "no GPU kernel"); }

void AttentionBackward(const Device&, const AttentionBackwardArgs&) {
  Require(false, "no GPU kernel");
}

}  // namespace jk
