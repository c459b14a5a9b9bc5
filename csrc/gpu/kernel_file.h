// Compiled kernels that travel with picks: ours, and the plans that cuDNN compiles at run time.
//
// They are machine code, so no such file is ever looked for. The user names it.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace convscope {

// Its kernels serve the process from now on. Throws std::invalid_argument, and then loads none.
void load_kernel_file(const std::string& path);

// `key` must name all that the code depends on, so that a file from elsewhere only misses.
std::optional<std::string> loaded_kernel(const std::string& key);

// For whoever compiles a kernel that no loaded file had.
void note_missing_kernel();
// If this thread has noted one since it last asked, names the loaded files and what they are for.
std::optional<std::string> files_that_missed();

// From now on, the kernels that are offered on any thread are kept.
void begin_kernel_file();
void offer_to_kernel_file(const std::string& key, const std::function<std::string()>& image);
// The file's bytes. `made_for` is for people to read.
std::string finish_kernel_file(const std::string& made_for);

}  // namespace convscope
