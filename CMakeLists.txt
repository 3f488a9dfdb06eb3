cmake_minimum_required(VERSION 3.26)
project(jaxkernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Hidden symbols keep each module's copy of an inline function, and its instruction set, to itself.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

if(NOT XLA_FFI_INCLUDE)
  ask_python(XLA_FFI_INCLUDE "import jaxlib; print(jaxlib.__path__[0] + '/include')")
endif()

# Empty means every back end whose compiler is found.
if(NOT JAXKERNELS_BACKENDS)
  set(JAXKERNELS_BACKENDS "$ENV{JAXKERNELS_BACKENDS}")
endif()
string(REPLACE "," ";" backends "${JAXKERNELS_BACKENDS}")
foreach(backend IN LISTS backends)
  if(NOT backend MATCHES "^(cpu|cuda|rocm)$")
    message(FATAL_ERROR "JAXKERNELS_BACKENDS takes cpu, cuda and rocm, but has '${backend}'")
  endif()
endforeach()

file(GLOB handler_sources CONFIGURE_DEPENDS xla_ffi/common/*.cc xla_ffi/*/ffi.cc xla_ffi/ops/*/ffi.cc)
file(GLOB cpu_sources CONFIGURE_DEPENDS xla_ffi/cpu/*.cc xla_ffi/*/cpu*.cc xla_ffi/ops/*/cpu*.cc)
file(GLOB gpu_sources CONFIGURE_DEPENDS xla_ffi/*/*.cu xla_ffi/ops/*/*.cu)

function(use_project_headers target)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/xla_ffi")
  target_include_directories(${target} SYSTEM PRIVATE "${XLA_FFI_INCLUDE}")
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wno-psabi>)
endfunction()

# The argument decoding of every op, compiled once for all back ends.
add_library(handlers OBJECT ${handler_sources})
use_project_headers(handlers)
target_compile_options(handlers PRIVATE -O2)

# A Python extension. In a wheel it keeps to the stable ABI, and so loads in later Pythons too.
function(add_extension name)
  if(SKBUILD_SABI_VERSION)
    set(abi USE_SABI ${SKBUILD_SABI_VERSION})
  endif()
  set(module "${PROJECT_SOURCE_DIR}/xla_ffi/module.cc")
  Python_add_library(${name} MODULE WITH_SOABI ${abi} "${module}" ${ARGN})
  use_project_headers(${name})
  set_property(SOURCE "${module}" PROPERTY COMPILE_DEFINITIONS "JK_MODULE=$<TARGET_PROPERTY:NAME>"
               "$<TARGET_PROPERTY:MODULE_DEFINITIONS>")
endfunction()

# The handlers, linked with one back end's kernels.
function(add_backend name)
  add_extension(${name} $<TARGET_OBJECTS:handlers> ${ARGN})
  target_link_options(${name} PRIVATE LINKER:--gc-sections $<$<CONFIG:Release>:-s>)
  install(TARGETS ${name} LIBRARY DESTINATION jaxkernels)
endfunction()

# Without JAXKERNELS_BACKENDS, a machine that cannot have one back end still gets the others.
macro(give_up backend level)
  if(backends)
    message(FATAL_ERROR "JAXKERNELS_BACKENDS asks for ${backend}, but " ${ARGN})
  endif()
  message(${level} "Not building the ${backend} back end (the CPU one is built): " ${ARGN})
  return()
endmacro()

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
include(cmake/rocm.cmake)

option(JAXKERNELS_EMULATOR "Offer the targets _emulator32 and _emulator64, for the tests")
option(JAXKERNELS_REMOTE "Offer the targets _proxy and runner_<instruction set>, for the tests")
if(JAXKERNELS_EMULATOR)
  add_subdirectory(tests/emulator EXCLUDE_FROM_ALL)
endif()
if(JAXKERNELS_REMOTE)
  add_subdirectory(tests/remote EXCLUDE_FROM_ALL)
endif()
