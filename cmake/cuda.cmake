if(backends AND NOT "cuda" IN_LIST backends)
  return()
endif()

find_program(nvcc NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
             PATH_SUFFIXES bin NO_CACHE)
if(NOT nvcc)
  if(backends)
    message(FATAL_ERROR "JAXKERNELS_BACKENDS asks for cuda, but nvcc was not found: set CUDA_HOME")
  endif()
  return()
endif()
set(CMAKE_CUDA_COMPILER "${nvcc}")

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

enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# With cudart inside it, the module loads on a machine that has no driver.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

add_backend(_cuda ${gpu_sources})
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
