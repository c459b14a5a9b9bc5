#include "gpu/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <ctime>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

namespace convscope {
namespace {

std::string cache_root() {
  for (const auto& [name, rest] : {std::pair{"CONVSCOPE_CACHE", "/"},
                                   {"XDG_CACHE_HOME", "/convscope/"},
                                   {"HOME", "/.cache/convscope/"}}) {
    if (const char* value = std::getenv(name); value && *value) return value + std::string(rest);
  }
  return "";
}

std::string digest_of(const std::string& bytes) {
  return std::to_string(std::hash<std::string>()(bytes));
}

// A file holds its whole key, so two keys with one digest cannot be mistaken for each other.
std::string heading_for(const std::string& key) { return std::to_string(key.size()) + '\n' + key; }

constexpr std::string_view kDraftPrefix = ".convscope-draft-";
// A write takes milliseconds, so a draft of this age was left by a process that was killed.
constexpr time_t kDraftSeconds = 3600;
constexpr size_t kLongestKey = 1 << 24;

// The folder may hold anything. A file of ours is named after the key that it begins with.
bool is_entry(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  size_t checksum = 0, key_size = 0;
  if (!(file >> checksum >> key_size) || file.get() != '\n' || key_size > kLongestKey) return false;
  std::string key(key_size, '\0');
  return file.read(key.data(), key_size) && digest_of(key) == path.filename().string();
}

}  // namespace

DiskCache::DiskCache(const std::string& name, size_t most_bytes)
    : folder_(cache_root()), most_bytes_(most_bytes) {
  if (!folder_.empty()) folder_ += name;
}

std::string DiskCache::file_for(const std::string& key) const {
  return folder_ + '/' + digest_of(key);
}

std::optional<std::string> DiskCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::ifstream file(file_for(key), std::ios::binary);
  std::string checksum;
  std::ostringstream rest;
  if (!std::getline(file, checksum) || !(rest << file.rdbuf())) return std::nullopt;
  const std::string body = rest.str(), heading = heading_for(key);
  if (checksum != digest_of(body) || !body.starts_with(heading)) return std::nullopt;
  utimensat(AT_FDCWD, file_for(key).c_str(), nullptr, 0);
  return body.substr(heading.size());
}

void DiskCache::keep(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  std::string partial = folder_ + '/' + std::string(kDraftPrefix) + "XXXXXX";
  const int file = mkostemp(partial.data(), O_CLOEXEC);
  if (file < 0) return;
  const std::string body = heading_for(key) + value, bytes = digest_of(body) + '\n' + body;
  const bool written = write(file, bytes.data(), bytes.size()) == std::ssize(bytes);
  if (close(file) != 0 || !written || rename(partial.c_str(), file_for(key).c_str()) != 0) {
    unlink(partial.c_str());
  }
  drop_least_recently_used();
}

void DiskCache::drop_least_recently_used() const {
  std::multimap<std::pair<time_t, long>, std::pair<std::string, size_t>, std::greater<>> by_use;
  size_t total = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder_, error); !error && entry != end(entry);
       entry.increment(error)) {
    struct stat status;
    if (lstat(entry->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    const std::string name = entry->path().filename();
    if (name.starts_with(kDraftPrefix) && std::time(nullptr) - status.st_mtime > kDraftSeconds) {
      unlink(entry->path().c_str());
    }
    if (name.find_first_not_of("0123456789") != name.npos) continue;
    total += status.st_size;
    by_use.emplace(std::pair(status.st_mtim.tv_sec, status.st_mtim.tv_nsec),
                   std::pair(entry->path().string(), status.st_size));
  }
  if (total <= most_bytes_) return;  // without reading a file
  total = 0;
  for (const auto& [used, file] : by_use) {
    if (!is_entry(file.first)) continue;
    total += file.second;
    if (total > most_bytes_) unlink(file.first.c_str());
  }
}

}  // namespace convscope
