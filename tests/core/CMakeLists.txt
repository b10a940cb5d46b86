# Uses the core as another C++ project would: with no torch and no Python.
cmake_minimum_required(VERSION 3.24)
project(hotops_core_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(HOTOPS_TORCH OFF)
set(ENV{HOTOPS_CUDA_ARCHS} none)
add_subdirectory(../.. hotops)

find_package(GTest REQUIRED)
add_executable(api_test api_test.cpp)
target_link_libraries(api_test PRIVATE hotops GTest::gmock_main)

include(GoogleTest)
enable_testing()
gtest_discover_tests(api_test)
