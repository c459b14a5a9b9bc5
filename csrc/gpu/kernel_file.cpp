#include "gpu/kernel_file.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace convscope {
namespace {

// After this line come fields, each its size, a newline and its bytes: a checksum of the rest, what
// the file was made for, and then keys and images in turn.
// python/convscope/native/kernel_file.py knows the words too.
constexpr std::string_view kKernelFileWords = "convscope kernels ", kKernelFileFormat = "1\n";
constexpr uintmax_t kLargestKernelFile = 256 << 20;  // as in python/convscope/values/files.py

using Images = std::map<std::string, std::string>;

struct KernelFiles {
  std::mutex mutex;
  Images loaded;
  std::string names;
  std::optional<Images> draft;
};

KernelFiles& kernel_files() {
  static auto& files = *new KernelFiles;
  return files;
}

thread_local bool kernel_was_missing = false;

std::string as_field(const std::string& bytes) {
  return std::to_string(bytes.size()) + '\n' + bytes;
}

std::string take_field(std::string_view& rest) {
  size_t size = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), size);
  rest.remove_prefix(end - rest.data());
  if (error != std::errc() || !rest.starts_with('\n') || size >= rest.size()) {
    throw std::invalid_argument("it is damaged or cut short");
  }
  const std::string field(rest.substr(1, size));
  rest.remove_prefix(1 + size);
  return field;
}

// Against damage, which the driver would run. FNV-1a, since std::hash may change with the compiler.
std::string checksum_of(std::string_view bytes) {
  uint64_t sum = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) sum = (sum ^ byte) * 0x100000001b3;
  return std::to_string(sum);
}

std::string read_kernel_file(const std::string& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) throw std::invalid_argument(error.message());
  if (size > kLargestKernelFile) throw std::invalid_argument("it has over 256 MiB");
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), size)) {
    throw std::invalid_argument("it cannot be read");
  }
  return bytes;
}

// Returns what it was made for.
std::string parse_kernel_file(std::string_view rest, Images& images) {
  const auto skip = [&](std::string_view words, const char* otherwise) {
    if (!rest.starts_with(words)) throw std::invalid_argument(otherwise);
    rest.remove_prefix(words.size());
  };
  skip(kKernelFileWords, "it is not a kernels file, which `convscope build --kernels` makes");
  skip(kKernelFileFormat, "it is damaged, or from a later convscope");
  if (const std::string checksum = take_field(rest); checksum != checksum_of(rest)) {
    throw std::invalid_argument("it is damaged or cut short");
  }
  std::string made_for = take_field(rest);
  std::ranges::replace_if(made_for, [](char c) { return c < ' ' || c > '~'; }, '?');
  while (!rest.empty()) {
    const std::string key = take_field(rest);
    images[key] = take_field(rest);
  }
  return made_for;
}

}  // namespace

void load_kernel_file(const std::string& path) {
  Images images;
  std::string name;
  try {
    name = path + " (made for " + parse_kernel_file(read_kernel_file(path), images) + ")";
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("Cannot load kernels from " + path + ": " + error.what() + ".");
  }
  auto& [mutex, loaded, names, draft] = kernel_files();
  const std::lock_guard lock(mutex);
  loaded.merge(images);
  if (names.find(name) == names.npos) names += (names.empty() ? "" : " or ") + name;
}

std::optional<std::string> loaded_kernel(const std::string& key) {
  KernelFiles& files = kernel_files();
  const std::lock_guard lock(files.mutex);
  const auto found = files.loaded.find(key);
  return found == files.loaded.end() ? std::nullopt : std::optional(found->second);
}

void note_missing_kernel() { kernel_was_missing = true; }

std::optional<std::string> files_that_missed() {
  if (!std::exchange(kernel_was_missing, false)) return std::nullopt;
  KernelFiles& files = kernel_files();
  const std::lock_guard lock(files.mutex);
  return files.names.empty() ? std::nullopt : std::optional(files.names);
}

void begin_kernel_file() {
  const std::lock_guard lock(kernel_files().mutex);
  kernel_files().draft.emplace();
}

void offer_to_kernel_file(const std::string& key, const std::function<std::string()>& image) {
  KernelFiles& files = kernel_files();
  const std::lock_guard lock(files.mutex);
  if (files.draft && !files.draft->contains(key)) files.draft->emplace(key, image());
}

std::string finish_kernel_file(const std::string& made_for) {
  const std::lock_guard lock(kernel_files().mutex);
  const Images images = std::exchange(kernel_files().draft, std::nullopt).value();
  std::string body = as_field(made_for);
  for (const auto& [key, image] : images) body += as_field(key) + as_field(image);
  return std::string(kKernelFileWords).append(kKernelFileFormat) + as_field(checksum_of(body)) +
         body;
}

}  // namespace convscope
