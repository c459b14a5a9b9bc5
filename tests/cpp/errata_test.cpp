#include "cudnn/errata.h"

#include <fstream>

#include "expect.h"

using namespace convscope;

namespace {

bool bans(const Errata& errata, const char* id, const char* pass, const char* shape = "1,1,4,4") {
  const Problem problem = Problem::parse({{"input", shape}, {"weight", shape}, {"pass", pass}});
  return errata.bans(problem, 90, Selector::parse(id).pattern.choice);
}

std::string file_with(const std::string& text) {
  const std::string path = scratch_folder + "/errata.json";
  std::ofstream(path) << text;
  return path;
}

constexpr const char* kVolume = "1,1,4,4,4";

}  // namespace

TEST(a_file_replaces_the_3d_rules_only_if_it_can_be_read) {
  const Versions versions{211, 91900, 91900};
  EXPECT(!bans(Errata(versions, file_with(R"({"rules": []})")), "eng23", "backward_data", kVolume));
  for (const char* text : {"", "{\"rules\": [", "[1]", "{\"rules\" []}"}) {
    const Errata errata(versions, file_with(text));
    EXPECT(bans(errata, "eng23", "backward_data", kVolume) && errata.doubts().size() == 1, text);
  }
}

TEST(a_files_versions_are_those_torch_was_built_with) {
  const std::string file = file_with(R"({"rules": [
      {"operation": "ConvFwd", "engine": 1, "cudnn_version_start": 91000, "cudnn_version_end": 91900},
      {"operation": "ConvFwd", "engine": 2, "cudnn_version_start": 91900, "cudnn_version_end": -1},
      {"operation": "ConvFwd"}, {"operation": "Matmul", "engine": 3}]})");
  const Errata older({211, 91800, 91900}, file), newer({211, 91900, 91800}, file);
  EXPECT(bans(older, "eng1", "forward") && !bans(older, "eng2", "forward"));
  EXPECT(!bans(newer, "eng1", "forward") && bans(newer, "eng2_k1=1", "forward"));
  EXPECT(!bans(newer, "eng2", "backward_data") && !bans(newer, "eng3", "forward"));
  EXPECT(newer.doubts().size() == 1);
}

TEST(a_torch_newer_than_the_table_is_doubted) {
  EXPECT(Errata({216, 92801, 92801}, "").doubts().empty());
  EXPECT(Errata({217, 92801, 92801}, "").doubts().size() == 1);
}

TEST(the_faulty_3d_engine_is_banned_by_cudnns_version_on_every_torch) {
  for (const int torch : {208, 209, 210, 214}) {
    for (const auto& [cudnn, faulty] :
         {std::pair{90701, false}, {90800, true}, {91002, true}, {91400, true}, {91500, false}}) {
      const Errata errata({torch, cudnn, cudnn}, "");
      EXPECT(bans(errata, "eng23", "forward", kVolume) == faulty, std::to_string(cudnn));
      EXPECT(bans(errata, "eng23", "backward_data", kVolume));
      EXPECT(!bans(errata, "eng23", "forward") &&
             !bans(errata, "eng23", "backward_filter", kVolume));
    }
  }
  EXPECT(bans(Errata({209, 91002, 91002}, file_with(R"({"rules": []})")), "eng23", "forward",
              kVolume));
  EXPECT(bans(Errata({209, 91002, 92301}, ""), "eng5", "forward"));
}
