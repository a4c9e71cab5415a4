{% set package, runtime = ("CUDAToolkit 12.8", "CUDA::cudart") if dialect == "cuda" else ("hip", "hip::host") %}
# Use add_subdirectory(), or install this project and use find_package({{ library }}). Then link {{ library }}::{{ library }}.
cmake_minimum_required(VERSION 3.20)
project({{ library }} LANGUAGES C)
include(GNUInstallDirs)
find_package({{ package }} REQUIRED)

add_library({{ library }}
{% for source in sources %}
  {{ source }}
{% endfor %}
)
add_library({{ library }}::{{ library }} ALIAS {{ library }})
set_target_properties({{ library }} PROPERTIES C_STANDARD 11 POSITION_INDEPENDENT_CODE ON)
target_include_directories({{ library }} PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries({{ library }} PUBLIC {{ runtime }})

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/{{ library }})
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/{{ library }}Config.cmake [=[
include(CMakeFindDependencyMacro)
find_dependency({{ package }})
include("${CMAKE_CURRENT_LIST_DIR}/{{ library }}Targets.cmake")
]=])
install(TARGETS {{ library }} EXPORT {{ library }}Targets)
install(EXPORT {{ library }}Targets NAMESPACE {{ library }}:: DESTINATION ${config_dir})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/{{ library }}Config.cmake DESTINATION ${config_dir})
install(FILES include/{{ library }}.h TYPE INCLUDE)
