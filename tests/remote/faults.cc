// A handler that makes the mistake it is asked for. See test_remote.py.
#include "common/call.h"

JK_HANDLER(runner_fault) {
  const jk::Buffer x = call.In("x");
  int32_t *in = x.as<int32_t>(), *out = call.Out("y").as<int32_t>();
  const std::string_view mistake = call.Text("mistake");
  if (mistake == "no result") return;
  for (int64_t i = 0; i < x.size(); ++i) out[i] = in[i];
  if (mistake == "overrun") out[0] = in[x.size()];
  if (mistake == "overflow") out[0] = in[1] + INT32_MAX;
  if (mistake == "write to an operand") in[0] = 7;
}
