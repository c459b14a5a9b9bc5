// Rules for a process that has no Python to make them.
#pragma once

#include "core/json_reader.h"
#include "force/rule.h"

namespace convscope {

// These throw std::runtime_error, with a sentence for the user.
std::string read_small_file(const std::string& path);
std::shared_ptr<PickTable> read_picks_file(const std::string& path);

std::shared_ptr<Rule> rule_that_applies(std::shared_ptr<const PickTable> picks, bool nearby,
                                        bool fallback);

// Python alone reads what users type. `convscope run` has it make the rules, and hands them to the
// program in this form. Layers are left out, since only Python has them, and so are the picks.
Json rule_to_json(const Rule& rule);
std::shared_ptr<Rule> rule_from_json(const JsonValue& data, const std::string& picks_file);

}  // namespace convscope
