# convscope build --library convscope-lib
# cmake -S examples/serve -B build -Dconvscope_DIR="$PWD/convscope-lib" && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(serve CXX)

find_package(convscope REQUIRED)
find_package(Threads REQUIRED)

add_executable(serve serve.cpp)
# A project that has find_package(Torch) keeps ${TORCH_LIBRARIES} in place of convscope::torch.
target_link_libraries(serve PRIVATE convscope::convscope convscope::torch Threads::Threads)
