# The proxy, a module that goes to this folder, and a runner for each instruction set. These
# targets are built only when named, and are never installed.
include_directories(..)
set(common "${PROJECT_SOURCE_DIR}/xla_ffi/common")
add_extension(_proxy "${common}/call.cc" "${common}/xla_call.cc"
              "${PROJECT_SOURCE_DIR}/xla_ffi/cpu/copy.cc" proxy.cc)
set_target_properties(_proxy PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")

set(JAXKERNELS_SANITIZE "" CACHE STRING "The runners' sanitisers, as in address,undefined")
set(flags "")
if(JAXKERNELS_SANITIZE)
  set(flags -fsanitize=${JAXKERNELS_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
endif()

list(FILTER handler_sources EXCLUDE REGEX "/xla_call\\.cc$")
add_library(server OBJECT runner.cc faults.cc ${handler_sources})
use_project_headers(server)
target_compile_options(server PRIVATE -O1 ${flags})

get_directory_property(isas DIRECTORY "${PROJECT_SOURCE_DIR}" BUILDSYSTEM_TARGETS)
list(FILTER isas INCLUDE REGEX "^kernels_")
list(TRANSFORM isas REPLACE "^kernels_" "")
foreach(isa IN LISTS isas)
  target_compile_options(kernels_${isa} PRIVATE ${flags})
  add_executable(runner_${isa} $<TARGET_OBJECTS:server> $<TARGET_OBJECTS:kernels_${isa}>)
  # At a fixed address, since older sanitisers fail at random under wide address randomisation.
  target_link_options(runner_${isa} PRIVATE ${flags} -pthread -no-pie)
  set_target_properties(runner_${isa} PROPERTIES POSITION_INDEPENDENT_CODE OFF
                        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endforeach()
