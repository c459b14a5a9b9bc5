// A program under `convscope run`. python/convscope/launch/program.py starts it, and leaves a
// process behind that turns what is reported here into the recording. The two share a folder:
//
//   request  what to record, and the rules
//   picks    the picks, if a rule applies some
//   report   the counts so far, replaced whole
//   answer   locked until the recording is saved; then why the program should fail, if it should
//
// The program's signals are left alone, and no descriptor stays open, since it may close any.
#pragma once

#include <string>

namespace convscope {

// Opens the blocks. Throws if the request cannot be read.
void begin_launched_program(const std::string& folder);

}  // namespace convscope
