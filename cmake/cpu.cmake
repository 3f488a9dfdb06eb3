# The CPU kernels are always built, once for each instruction set. Python picks one at import.
function(add_cpu_backend isa)
  add_library(kernels_${isa} OBJECT ${cpu_sources})
  use_project_headers(kernels_${isa})
  target_compile_options(kernels_${isa} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  add_backend(_cpu_${isa} $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_cpu_backend(baseline)  # SSE2 on x86-64, NEON on AArch64
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_cpu_backend(avx2 ${avx2})
  add_cpu_backend(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mtune=skylake-avx512
                  -mprefer-vector-width=512)
endif()
