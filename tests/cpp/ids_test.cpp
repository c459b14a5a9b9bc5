#include "core/ids.h"

#include <fstream>
#include <sstream>

#include "core/errors.h"
#include "expect.h"

using namespace convscope;

TEST(ids_are_read_as_the_shared_table_says) {
  std::ifstream table(samples_folder + "/ids.tsv");
  int rows = 0;
  for (std::string line; std::getline(table, line); ++rows) {
    if (!rows) continue;
    const std::string text = line.substr(0, line.find('\t'));
    std::string read = "\tno\t-\t-\t-\t-\t-";
    try {
      const Selector selector = Selector::parse(text);
      const AlgorithmId& id = selector.pattern;
      std::string knobs;
      for (const auto& [type, value] : id.choice.knobs) {
        knobs += (knobs.empty() ? "" : " ") + std::to_string(type) + "=" + std::to_string(value);
      }
      std::string parameters;
      for (const auto& [name, value] : id.routes.empty() ? Parameters() : id.routes[0].parameters) {
        parameters += (parameters.empty() ? "" : " ") + name + "=" + std::to_string(value);
      }
      const bool engine = id.kind == AlgorithmId::Kind::Engine;
      read = "\tyes\t" + (id.routes.empty() ? "-" : id.routes.front().name) + "\t" +
             (engine ? std::to_string(id.choice.engine) : "-") + "\t" +
             (knobs.empty() ? "-" : knobs) + "\t" + (id.is_cudnn() ? "yes" : "no") + "\t" +
             (parameters.empty() ? "-" : parameters);
      EXPECT(selector.family || id.text() == text, text);
    } catch (const Refused&) {
    }
    EXPECT(text + read == line, line);
  }
  EXPECT(rows > 20);
}

TEST(selectors_cover_what_they_leave_open_and_ids_only_themselves) {
  const auto selects = [](const char* selector, const char* id, bool exact = false) {
    return Selector::parse(selector, exact).selects(Selector::parse(id).pattern, kWinograd);
  };
  EXPECT(selects("eng4", "eng4_k2=1") && selects("eng4", "eng4"));
  EXPECT(!selects("eng4", "eng46") && !selects("eng4", "route:crop/eng4"));
  EXPECT(!selects("eng4_k2=1", "eng4_k2=1_k3=1") && !selects("eng4_k2=1", "eng4_k2=10"));
  EXPECT(!selects("eng4", "eng4_k2=1", true) && selects("eng4", "eng4", true));
  EXPECT(selects("legacy:FFT", "legacy:FFT+FMA") && !selects("legacy:FFT", "legacy:FFT_TILING"));
  EXPECT(selects("route:crop", "route:crop/native") && !selects("native", "route:crop/native"));
  EXPECT(selects("route:crop/eng4", "route:crop/eng4_k2=1"));
  EXPECT(!selects("route:split_batch_2", "route:split_batch_32/native"));
  EXPECT(selects("route:tiles", "route:tiles:rows=8") &&
         selects("route:tiles:rows=8", "route:tiles:rows=8"));
  EXPECT(selects("route:tiles/eng4", "route:tiles:rows=8/eng4_k2=1"));
  EXPECT(!selects("route:tiles:rows=8", "route:tiles:rows=80"));
  EXPECT(selects("winograd", "route:crop/eng4") && !selects("fft", "eng4"));
}
