cmake_minimum_required(VERSION 3.21)
project(splitcore_example LANGUAGES CXX)

find_package(splitcore 0.1 REQUIRED)
add_executable(causal causal.cpp)
target_link_libraries(causal PRIVATE splitcore::splitcore)
