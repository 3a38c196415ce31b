# The CUDA kernels: run on the CPU through the emulator, and compiled by nvcc where there is one.
set(BK_CUDA_SOURCES "${PROJECT_SOURCE_DIR}/csrc" CACHE PATH "The csrc folder, or a copy")
option(BK_NVCC "Compile the CUDA kernels for sm_80 and sm_90 if nvcc is found" ON)

add_executable(test_cuda tests/cpp/test_cuda.cpp)
target_include_directories(test_cuda PRIVATE tests/cpp/emulator "${BK_CUDA_SOURCES}")
target_compile_options(test_cuda PRIVATE -Wno-unknown-pragmas)
add_test(NAME cuda_on_cpu COMMAND test_cuda)

# A plain command: enabling CMake's CUDA language takes longer than compiling the kernels.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(BK_NVCC AND CMAKE_CUDA_COMPILER)
  file(GLOB sources "${BK_CUDA_SOURCES}/*/cuda/*")
  foreach(op assignment sinkhorn)
    add_custom_command(OUTPUT ${op}.o DEPENDS ${sources} VERBATIM
      COMMAND "${CMAKE_CUDA_COMPILER}" -std=c++17 -O3 -Werror all-warnings
        -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
        -Xptxas=--verbose,--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error
        -I "${BK_CUDA_SOURCES}" -c "${BK_CUDA_SOURCES}/${op}/cuda/kernels.cu" -o ${op}.o)
  endforeach()
  add_custom_target(cuda_kernels ALL DEPENDS assignment.o sinkhorn.o)
elseif(BK_NVCC)
  message(STATUS "nvcc was not found, so the CUDA kernels are only emulated")
endif()
