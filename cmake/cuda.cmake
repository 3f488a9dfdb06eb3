if(backends AND NOT "cuda" IN_LIST backends)
  return()
endif()

find_program(nvcc NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
             PATH_SUFFIXES bin NO_CACHE)
if(NOT nvcc)
  give_up(cuda STATUS "nvcc was not found: set CUDA_HOME")
endif()

# CUDAARCHS chooses. Otherwise build for the visible GPUs, or for sm_80 with PTX for later ones.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing ERROR_QUIET RESULT_VARIABLE failed)
  set(CMAKE_CUDA_ARCHITECTURES 80)
  if(NOT failed AND listing MATCHES "^[0-9]+\\.[0-9]")
    string(REPLACE "." "" listing "${listing}")
    string(REGEX MATCHALL "[0-9]+" visible "${listing}")
    list(REMOVE_DUPLICATES visible)
    list(FILTER visible EXCLUDE REGEX "^[1-7][0-9]$")
    if(visible)
      list(TRANSFORM visible REPLACE "^90$" "90a")  # Hopper's own instructions
      list(TRANSFORM visible APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
    else()
      message(WARNING "The CUDA kernels need sm_80 or later, and will not run on the visible GPU")
    endif()
  endif()
endif()

set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(NOT architectures)
  set(architectures $ENV{CUDAARCHS})
endif()
string(REGEX MATCHALL "[0-9]+[af]?" architectures "${architectures}")

# CMake, or the build, would stop at an nvcc that cannot do the job, so it is tried first.
set(remedy "install a newer CUDA toolkit, and set CUDA_HOME to it")
set(oldest 12.0)
if("89" IN_LIST architectures)
  set(oldest 12.1)  # for Ada's FP8 conversions
endif()
execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(banner MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS oldest)
  give_up(cuda WARNING "${nvcc} is version ${CMAKE_MATCH_1}, and the CUDA kernels need ${oldest} "
                       "or later here: ${remedy}")
endif()

separate_arguments(trial_flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND trial_flags -ccbin "${CMAKE_CUDA_HOST_COMPILER}")
elseif(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  list(APPEND trial_flags -ccbin "$ENV{CUDAHOSTCXX}")
endif()
file(WRITE "${PROJECT_BINARY_DIR}/trial.cu" "__global__ void Trial() {}\n")
foreach(architecture IN LISTS architectures)
  execute_process(COMMAND "${nvcc}" ${trial_flags} -std=c++17 -arch=sm_${architecture} -fatbin trial.cu
                  WORKING_DIRECTORY "${PROJECT_BINARY_DIR}" OUTPUT_QUIET ERROR_VARIABLE complaint
                  RESULT_VARIABLE failed)
  if(failed)
    string(REGEX MATCH "[^\n]*(fatal|error)[^\n\\\\]*" complaint "${complaint}")
    give_up(cuda WARNING "${nvcc} cannot compile CUDA for sm_${architecture} (${complaint}): ${remedy}")
  endif()
endforeach()

set(CMAKE_CUDA_COMPILER "${nvcc}")
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# With cudart inside it, the module loads on a machine that has no driver.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

add_backend(_cuda ${gpu_sources})
target_compile_options(_cuda PRIVATE -fno-stack-protector
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr> -ffunction-sections -fdata-sections)
string(REGEX MATCH "^[0-9]+" major "${CMAKE_CUDA_COMPILER_VERSION}")
set_property(TARGET _cuda PROPERTY MODULE_DEFINITIONS JK_CUDA_MAJOR=${major})
