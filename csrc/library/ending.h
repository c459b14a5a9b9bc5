// Speaking from inside someone's process, and failing it as it ends.
#pragma once

#include <string>
#include <string_view>

namespace convscope {

// Never blocks, and is safe in a signal handler.
void write_to_stderr(std::string_view text);
// One line, under convscope's name.
void say_on_stderr(const std::string& text);

// If the process is ending with status 0, it writes the message and ends with this one instead.
void fail_unless_failed(int status, const std::string& message);

}  // namespace convscope
