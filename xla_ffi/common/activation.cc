#include "common/activation.h"

#include "common/call.h"

namespace jk {

Activation ReadActivation(const Call& call) {
  const auto at = [&](int index) { return call.FloatAt("activation", index); };
  const float alpha = at(0), cubic = at(1), limit = at(2), up_offset = at(3);
  const bool plain = alpha == 1 && cubic == 0 && limit == Infinity() && up_offset == 0;
  using Kind = Activation::Kind;
  return {plain ? Kind::kPlainSwiglu : Kind::kGeneral, alpha, cubic, limit, up_offset};
}

}  // namespace jk
