// Usage: PROGRAM cpu|cuda SAMPLES_FOLDER SCRATCH_FOLDER
#include "expect.h"

int main(int, char** argv) {
  on_gpu = argv[1] == std::string("cuda");
  samples_folder = argv[2];
  scratch_folder = argv[3];
  for (const auto& [name, test] : all_tests) {
    std::printf("ran %s\n", name.c_str());
    test();
  }
  return failures != 0;
}
