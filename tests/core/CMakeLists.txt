# Uses the installed package as another C++ project would: with no torch and no Python.
cmake_minimum_required(VERSION 3.24)
project(hotops_core_tests LANGUAGES CXX)

find_package(hotops REQUIRED)
find_package(GTest REQUIRED)
add_executable(api_test api_test.cpp)
target_link_libraries(api_test PRIVATE hotops::hotops GTest::gmock_main)
target_compile_definitions(api_test PRIVATE $<$<BOOL:${hotops_CUDA_ARCHS}>:HAS_GPU_LIBRARY>)

include(GoogleTest)
enable_testing()
# With the cards hidden, a machine that has some answers like one that has none.
gtest_discover_tests(api_test PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)

# A copy, so that nothing else of the source tree is within its reach.
file(COPY ../../examples/cpp/ DESTINATION example)
add_test(NAME example
  COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test example example/build --build-generator ${CMAKE_GENERATOR}
          --build-options -Dhotops_DIR=${hotops_DIR} --test-command decode_step)
