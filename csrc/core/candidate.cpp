#include "core/candidate.h"

#include <array>

namespace convscope {

Json Candidate::to_json() const {
  constexpr std::array names = {"A", "fallback", "B", "legacy"};
  std::vector<Json> places;
  for (const auto& [list, place] : ranks) {
    places.push_back(std::vector<Json>{names[static_cast<size_t>(list)], place});
  }
  return Json::object({{"id", id.text()},
                       {"notes", note_names(notes)},
                       {"ranks", places},
                       {"refusal", Json::or_null(refusal)},
                       {"workspace", workspace_bytes},
                       {"allowed", allowed},
                       {"reason", Json::or_null(reason)},
                       {"turn", turn}});
}

}  // namespace convscope
