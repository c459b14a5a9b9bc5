#include "gpu/disk_cache.h"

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

TEST(eviction_removes_only_our_entries_and_abandoned_drafts) {
  namespace fs = std::filesystem;
  setenv("CONVSCOPE_CACHE", scratch_folder.c_str(), 1);
  const fs::path folder = scratch_folder + "/shared";
  const DiskCache cache("shared", 2500);
  cache.keep("old", std::string(1000, 'x'));
  fs::copy(fs::directory_iterator(folder)->path(), folder / "7");  // a user's copy of an entry
  const std::vector<std::string> kept = {"notes.txt", "2024", "partial-result"};
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(2);
  for (const auto& name : {kept[0], kept[1], kept[2], std::string(".convscope-draft-killed")}) {
    std::ofstream(folder / name) << "1\n3\n" << std::string(5000, 'y');
    fs::last_write_time(folder / name, long_ago);
  }
  std::ofstream(folder / ".convscope-draft-active") << "1";
  for (const char* key : {"newer", "newest"}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    cache.keep(key, std::string(1000, 'x'));
  }
  EXPECT(!cache.find("old") && cache.find("newer") && cache.find("newest"));
  for (const auto& name : kept) EXPECT(fs::exists(folder / name), name);
  EXPECT(fs::exists(folder / "7") && fs::exists(folder / ".convscope-draft-active"));
  EXPECT(!fs::exists(folder / ".convscope-draft-killed"));
}

TEST(a_cache_that_cannot_be_written_is_no_error) {
  setenv("CONVSCOPE_CACHE", "/dev/null/cache", 1);
  const DiskCache cache("kernels", 1 << 20);
  cache.keep("key", "value");
  EXPECT(!cache.find("key"));
}
