// The Python extension, built once for each back end under the name JK_MODULE.
#include <nanobind/nanobind.h>

#include "common/call.h"

namespace nb = nanobind;

namespace {

// The widest instruction set that this processor and its operating system support.
const char* BestInstructionSet() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return "avx512";
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#endif
  return "baseline";
}

}  // namespace

// The extra level expands JK_MODULE before nanobind pastes it.
#define JK_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

JK_DEFINE_MODULE(JK_MODULE, module) {
  nb::list ops;
  for (const auto& entry : jk::Handlers()) ops.append(entry.first.c_str());
  nb::dict constants;
  for (const auto& [name, value] : jk::Constants()) constants[name.c_str()] = value;
  const auto [major, minor] = jk::XlaFfiVersion();
  module.attr("ops") = ops;
  module.attr("constants") = constants;
  module.attr("handler") = nb::capsule(jk::XlaEntryPoint());
  module.attr("ffi_version") = nb::make_tuple(major, minor);
  module.attr("best_instruction_set") = BestInstructionSet();
}
