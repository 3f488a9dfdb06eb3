# The GPU kernels as host code, at each warp size. These targets are built only when named, and
# are never installed: the modules go to this folder.
set(kernels ${gpu_sources})
list(FILTER kernels EXCLUDE REGEX "/gpu/device\\.cu$")
set_source_files_properties(${kernels} faults.cu PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-O1;-fno-strict-aliasing;-fsanitize=alignment,bounds;-Wno-unknown-pragmas;-Wno-maybe-uninitialized;-Wno-sign-compare")
include_directories(..)

add_library(emulator OBJECT early.cc fibers.cc matrix.cc)
use_project_headers(emulator)
target_compile_options(emulator PRIVATE -U_FORTIFY_SOURCE)  # which forbids longjmp between stacks

function(add_emulator name lanes)
  add_extension(${name} $<TARGET_OBJECTS:handlers> $<TARGET_OBJECTS:emulator> faults.cu ${ARGN})
  target_compile_definitions(${name} PRIVATE JK_EMULATOR=${lanes})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
endfunction()

add_emulator(_emulator32 32 ${kernels})
add_emulator(_emulator64 64 ${kernels})

# _emulator64 with two mistakes that only 64 lanes reveal. test_emulator.py expects tests to fail.
add_emulator(_emulator64_mutant 64)
add_dependencies(_emulator64_mutant _emulator64)
set(unchanged "$<FILTER:$<TARGET_OBJECTS:_emulator64>,INCLUDE,/xla_ffi/(attention|gemm|gpu|ops)/.*\\.cu>")

# Compiles one source again, with an edited copy of a header.
macro(mutate name source header right wrong)
  set(original "${PROJECT_SOURCE_DIR}/xla_ffi/${header}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${original}")
  file(READ "${original}" text)
  string(REPLACE "${right}" "${wrong}" text "${text}")
  file(CONFIGURE OUTPUT "${name}/${header}" CONTENT "@text@" @ONLY)
  add_library(${name} OBJECT "${PROJECT_SOURCE_DIR}/xla_ffi/${source}")
  target_include_directories(${name} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  use_project_headers(${name})
  target_compile_definitions(${name} PRIVATE JK_EMULATOR=64)
  target_link_libraries(_emulator64_mutant PRIVATE ${name})
  set(unchanged "$<FILTER:${unchanged},EXCLUDE,${source}>")
endmacro()

mutate(wrong_lanes ops/paged_attention/gpu_decode.cu gpu/mma.h "4 * (Lane() / 16)" "4 * (3 - Lane() / 16)")
mutate(fixed_32 ops/rms_norm/gpu.cu gpu/reduce.h "mask < kWarpSize" "mask < 32")
target_link_libraries(_emulator64_mutant PRIVATE "${unchanged}")
