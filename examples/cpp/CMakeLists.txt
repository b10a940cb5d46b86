cmake_minimum_required(VERSION 3.24)
project(hotops_example LANGUAGES CXX)

find_package(hotops 0.1 REQUIRED)

add_executable(decode_step decode_step.cpp)
target_link_libraries(decode_step PRIVATE hotops::hotops)
