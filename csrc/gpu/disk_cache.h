// Keeps what is slow to make in files, which any number of processes and hosts may share.
#pragma once

#include <optional>
#include <string>

namespace convscope {

// It only saves time, so a file that is missing, damaged or unwritable is a miss and no error.
class DiskCache {
 public:
  // `name` is a folder beside the builds: see cache_folder in native/build.py.
  DiskCache(const std::string& name, size_t most_bytes);

  std::optional<std::string> find(const std::string& key) const;
  void keep(const std::string& key, const std::string& value) const;

 private:
  std::string file_for(const std::string& key) const;
  void drop_least_recently_used() const;

  std::string folder_;  // empty if the user has no home
  size_t most_bytes_;
};

}  // namespace convscope
