cmake_minimum_required(VERSION 3.21)
project(splitcore VERSION 0.1.0 LANGUAGES CXX DESCRIPTION "Fused, load-balanced attention")

option(SPLITCORE_BUILD_TESTS "Build the C++ tests (needs GoogleTest)" OFF)
option(SPLITCORE_BUILD_BENCHMARKS "Build the programs in bench/ (needs Google Benchmark)" OFF)
option(SPLITCORE_BUILD_PYTHON "Build the Python extension (needs nanobind)" OFF)
option(SPLITCORE_UNITY_BUILD "Compile each target as one file, which is faster from scratch" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic>")

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
include(cmake/cuda.cmake)

add_subdirectory(src)

if(SPLITCORE_BUILD_PYTHON)
  add_subdirectory(python/binding)
endif()

if(SPLITCORE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(SPLITCORE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()

if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
