if(backends AND NOT "rocm" IN_LIST backends)
  return()
endif()

set(rocm_root "$ENV{ROCM_PATH}")
if(NOT rocm_root)
  set(rocm_root /opt/rocm)
endif()
if(DEFINED ENV{HIPCXX})
  find_program(hip_clang NAMES "$ENV{HIPCXX}" NO_CACHE)
else()
  find_program(hip_clang clang++ PATHS "${rocm_root}" PATH_SUFFIXES lib/llvm/bin llvm/bin
               NO_DEFAULT_PATH NO_CACHE)
endif()
find_library(hip_runtime amdhip64 HINTS "${rocm_root}/lib" NO_CACHE)
if(NOT hip_clang OR NOT hip_runtime)
  give_up(rocm STATUS "ROCm's clang++ and libamdhip64 were not both found in ${rocm_root}: "
                      "set ROCM_PATH")
endif()

# HIPARCHS chooses. Otherwise build for the visible GPUs, or for every supported one.
set(supported gfx90a gfx942)
string(REPLACE "," ";" architectures "$ENV{HIPARCHS}")
if(NOT architectures)
  cmake_path(REPLACE_FILENAME hip_clang amdgpu-arch OUTPUT_VARIABLE lister)
  execute_process(COMMAND "${lister}" OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "gfx[0-9a-f]+" visible "${listing}")
  foreach(architecture IN LISTS supported)
    if(NOT visible OR architecture IN_LIST visible)
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
  if(NOT architectures)
    set(architectures ${visible})
  endif()
endif()
foreach(architecture IN LISTS architectures)
  if(NOT architecture IN_LIST supported)
    give_up(rocm WARNING "${architecture} is not supported: the kernels need 64 lanes and MFMA, and "
                         "are written for gfx90a (MI200) and gfx942 (MI300)")
  endif()
endforeach()

# CMake's own HIP language takes only AMD's directory layout, and not a distribution's packages.
list(TRANSFORM architectures PREPEND "--offload-arch=")
separate_arguments(hip_flags UNIX_COMMAND "$ENV{HIPFLAGS}")
if(NOT "${rocm_root}/include" IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  list(APPEND hip_flags -isystem "${rocm_root}/include")  # Clang would prefer a distribution's.
endif()
foreach(source IN LISTS gpu_sources)
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}/xla_ffi" OUTPUT_VARIABLE name)
  string(REPLACE "/" "-" name "${name}")
  set(object "${PROJECT_BINARY_DIR}/hip/${name}.o")
  add_custom_command(
    OUTPUT "${object}" DEPENDS "${source}" DEPFILE "${object}.d" COMMENT "Building HIP object ${name}"
    COMMAND "${hip_clang}" -x hip -std=c++17 -O3 -Wall -Wno-cuda-compat -fPIC -fvisibility=hidden
            ${architectures} "--rocm-path=${rocm_root}" ${hip_flags} "-I${PROJECT_SOURCE_DIR}/xla_ffi"
            -MD -MF "${object}.d" -c "${source}" -o "${object}"
    VERBATIM)
  list(APPEND hip_objects "${object}")
endforeach()
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/hip")

add_backend(_rocm ${hip_objects})
target_link_libraries(_rocm PRIVATE "${hip_runtime}")
set_target_properties(_rocm PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
