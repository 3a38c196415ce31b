# Builds the kernels as plain libraries, for sanitizers and editors. The Python package does not
# use this file: it compiles the same sources through torch.utils.cpp_extension.
cmake_minimum_required(VERSION 3.18)
project(bayes_kernels LANGUAGES CXX)

option(BK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(BK_WIDE_BASELINE "Give the baseline AVX-512's tile shapes, to test them on any CPU" OFF)
option(BK_CUDA "Also build the CUDA kernels and their emulator" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(OpenMP REQUIRED)
enable_testing()

add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno)
if(BK_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
  # Instrumenting is most of the build's time. It is no use in a unit that this CPU cannot run,
  # nor twice for AVX-512's tile shapes.
  if(EXISTS /proc/cpuinfo)
    file(STRINGS /proc/cpuinfo avx512 REGEX avx512f)
    if(NOT avx512)
      set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
    elseif(BK_WIDE_BASELINE)
      set_source_files_properties(csrc/isa/baseline.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
    endif()
  endif()
else()
  add_compile_options(-O3)
endif()
if(BK_WIDE_BASELINE)
  set_source_files_properties(csrc/isa/baseline.cpp PROPERTIES
    COMPILE_DEFINITIONS "BK_LANES=16;BK_REGISTERS=32")
endif()

set(BK_OPS attention sinkhorn assignment linear pooled pooled_passes orders summary scores)
file(GLOB BK_ISA_UNITS csrc/isa/*.cpp)
foreach(op IN LISTS BK_OPS)
  add_library(${op} STATIC ${BK_ISA_UNITS})
  target_include_directories(${op} PUBLIC csrc/${op}/cpu csrc)
  target_link_libraries(${op} PUBLIC OpenMP::OpenMP_CXX)
  add_executable(test_${op} tests/cpp/test_${op}.cpp)
  target_link_libraries(test_${op} PRIVATE ${op})
  add_test(NAME ${op} COMMAND test_${op})
endforeach()

if(BK_CUDA)
  include(tests/cpp/cuda.cmake)
endif()
