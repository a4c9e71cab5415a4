# kgen export specs/examples --out kernels
# cmake -S examples/c -B build -DKERNELS=$PWD/kernels && cmake --build build && build/example
cmake_minimum_required(VERSION 3.20)
project(example LANGUAGES C)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(KERNELS "" CACHE PATH "The folder that kgen export wrote. Leave it empty to find an installed library.")
if(KERNELS)
  add_subdirectory(${KERNELS} kernels)
else()
  find_package(kernels REQUIRED)
endif()

add_executable(example main.c cases.c)
target_link_libraries(example PRIVATE kernels::kernels m)
