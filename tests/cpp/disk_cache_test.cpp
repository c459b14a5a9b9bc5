#include "core/disk_cache.h"

#include <filesystem>
#include <fstream>
#include <thread>

#include "expect.h"

using namespace convscope;

TEST(a_damaged_cache_file_is_a_miss) {
  setenv("CONVSCOPE_CACHE", scratch_folder.c_str(), 1);
  const DiskCache cache("damaged", 1 << 20);
  const std::string value("a\0\nb", 4);
  EXPECT(!cache.find("key"));
  cache.keep("key", value);
  EXPECT(cache.find("key") == value && !cache.find("ke"));
  const auto file = std::filesystem::directory_iterator(scratch_folder + "/damaged")->path();
  for (size_t place = 0, size = file_size(file); place < size; ++place) {
    cache.keep("key", value);
    std::fstream(file).seekp(place).put('!');
    EXPECT(!cache.find("key"), std::to_string(place));
    cache.keep("key", value);
    resize_file(file, place);
    EXPECT(!cache.find("key"), std::to_string(place));
  }
}

TEST(a_full_cache_drops_what_was_used_longest_ago) {
  setenv("CONVSCOPE_CACHE", scratch_folder.c_str(), 1);
  const DiskCache cache("full", 2500);
  const auto later = [] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); };
  for (const char* key : {"used", "unused"}) {
    cache.keep(key, std::string(1000, 'x'));
    later();
  }
  cache.find("used");
  later();
  cache.keep("new", std::string(1000, 'x'));
  EXPECT(cache.find("used") && cache.find("new") && !cache.find("unused"));
}

TEST(a_cache_that_cannot_be_written_is_no_error) {
  setenv("CONVSCOPE_CACHE", "/dev/null/cache", 1);
  const DiskCache cache("kernels", 1 << 20);
  cache.keep("key", "value");
  EXPECT(!cache.find("key"));
}
