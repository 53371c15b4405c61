cmake_minimum_required(VERSION 3.16)
project(primes CXX)

find_package(spinwire 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(primes primes.cpp)
target_compile_features(primes PRIVATE cxx_std_17)
target_link_libraries(primes PRIVATE spinwire::spinwire Threads::Threads)
