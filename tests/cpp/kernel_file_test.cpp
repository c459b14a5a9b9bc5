#include "gpu/kernel_file.h"

#include <filesystem>
#include <fstream>

#include "expect.h"
#include "gpu/compiler.h"

using namespace convscope;

namespace {

// Why it is refused, or nothing.
std::string refusal_of_kernel_file(const std::string& bytes) {
  const std::string path = scratch_folder + "/picks.kernels";
  std::ofstream(path, std::ios::binary) << bytes;
  try {
    load_kernel_file(path);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

}  // namespace

TEST(a_kernel_file_spares_compiling_and_says_what_it_lacks) {
  const std::string source = "extern \"C\" __global__ void travels(int* p) { *p = 9; }";
  setenv("CONVSCOPE_CACHE", (scratch_folder + "/here").c_str(), 1);
  begin_kernel_file();
  const std::string image = compile_kernels(source, 90);
  const std::string bytes = finish_kernel_file("a test");
  EXPECT(!files_that_missed());  // none is loaded

  // Any byte that is changed or missing is noticed, and nothing of that file is used.
  for (size_t place = 0; place < bytes.size(); place += place < 64 ? 1 : 97) {
    std::string damaged = bytes;
    damaged[place] ^= 1;
    EXPECT(!refusal_of_kernel_file(damaged).empty(), std::to_string(place));
    EXPECT(!refusal_of_kernel_file(bytes.substr(0, place)).empty(), std::to_string(place));
  }
  const std::string fresh = scratch_folder + "/container";
  setenv("CONVSCOPE_CACHE", fresh.c_str(), 1);
  compile_kernels(source, 90);
  EXPECT(std::filesystem::remove_all(fresh) > 0);  // it was compiled, and kept

  EXPECT(refusal_of_kernel_file(bytes).empty());
  files_that_missed();
  EXPECT(compile_kernels(source, 90) == image);
  EXPECT(!std::filesystem::exists(fresh) && !files_that_missed());
  EXPECT(compile_kernels(source, 80) != image);
  EXPECT(files_that_missed().value_or("").ends_with("picks.kernels (made for a test)"));
}
