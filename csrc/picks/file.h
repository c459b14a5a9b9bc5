// Reads a picks file, with no torch and no Python.
#pragma once

#include "core/json_reader.h"
#include "picks/table.h"

namespace convscope {

struct TableOrError {
  std::shared_ptr<PickTable> table;  // null if there is an error
  std::string error;                 // says what is wrong, and with which pick
};

// `text` is as any release writes it. Fields that have a default may be left out, and unknown keys
// are passed over, as a later release's. Python also forgives other spellings, and respells them.
TableOrError read_picks(std::string_view text, int64_t cudnn);

// As a pick has it. Throws std::invalid_argument.
Problem read_problem(const JsonValue& data);

}  // namespace convscope
