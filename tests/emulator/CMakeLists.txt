# The GPU kernels as host code, at each warp size. These targets are built only when named, and
# are never installed: the modules go to this folder.
set(kernels ${gpu_sources})
list(FILTER kernels EXCLUDE REGEX "/gpu/device\\.cu$")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-O1;-fno-strict-aliasing;-fsanitize=alignment,bounds;-Wno-unknown-pragmas;-Wno-maybe-uninitialized;-Wno-sign-compare")
include_directories(..)

add_library(emulator OBJECT fibers.cc matrix.cc)
use_project_headers(emulator)
target_compile_options(emulator PRIVATE -U_FORTIFY_SOURCE)  # which forbids longjmp between stacks

foreach(lanes 32 64)
  set(name _emulator${lanes})
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NOSTRIP NB_DOMAIN jaxkernels
                      "${PROJECT_SOURCE_DIR}/xla_ffi/module.cc" $<TARGET_OBJECTS:handlers>
                      $<TARGET_OBJECTS:emulator> ${kernels})
  use_project_headers(${name})
  target_compile_definitions(${name} PRIVATE JK_MODULE=${name} JK_EMULATOR=${lanes})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
endforeach()
